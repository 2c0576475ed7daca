"""The caller's side of a request, in a process with a handle and in the proxy.

`router` picks a replica for each request, from the list that `subscriptions` keeps up to date.
"""
