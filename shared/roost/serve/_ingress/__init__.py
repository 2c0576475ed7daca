"""`serve.ingress`: makes a class's methods the routes of a Starlette or FastAPI application.

`decorator` is the entry, and `methods` recognises the class's methods. The rest import Starlette,
so they are loaded only when needed: `binding` gives the methods their `self`, `traversal` walks an
application, and `pickling` lets it travel to a replica.
"""
