"""Takes an application from its declaration to a release that the controller can roll out.

`deployment` and `settings` are what a program declares. `build` turns that into specs and stored
code, and `release` is the actor that keeps those and creates replicas from them.
"""
