"""The programs that docker-compose.yml and the Helm chart run around the services.

Each module is run with `python -m`, and is not a `roost` command.
"""
