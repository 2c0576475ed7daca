# Stands for a team's own image: Python, Ray and no Roost, for a user like that of rayproject/ray.
ARG ROOST_BASE_IMAGE=python:3.11-slim
FROM ${ROOST_BASE_IMAGE}

ARG PIP_NO_CACHE_DIR=1
ARG PIP_DISABLE_PIP_VERSION_CHECK=1
ARG PIP_ROOT_USER_ACTION=ignore
COPY ray.txt moto.txt /opt/
# The emulator of S3 is off the path, so that its libraries do not count as the image's.
RUN python -m pip install -r /opt/ray.txt \
    && python -m pip install --no-compile --target /opt/moto -r /opt/moto.txt \
    && useradd --uid 1000 --gid 100 --create-home ray && chmod 750 /home/ray
# Unless this names a provider, Ray asks three clouds which of them it runs on.
RUN echo 'provider: {type: local}' > /home/ray/ray_bootstrap_config.yaml

USER 1000:100
WORKDIR /home/ray
# A base image may name a folder of wheels, which no pod is to install from.
ENV HOME=/home/ray PIP_FIND_LINKS= UV_FIND_LINKS= PIP_NO_INDEX=0 UV_NO_INDEX=0
