"""The steps that docker-compose.yml and the Helm chart run around the services."""
