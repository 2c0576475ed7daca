"""What the GCS does for a submitted job before it is logged.

`uploads` takes in the files that jobs bring, and deletes them again. `specs` checks a request.
"""
