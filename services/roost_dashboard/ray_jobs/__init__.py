"""Ray's Jobs REST API, on top of the public gRPC API, so that Ray's own clients can run jobs.

`routes` answers the requests, and `messages` translates between Ray's JSON and Roost's messages.
"""
