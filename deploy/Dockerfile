# From the top of the repository: docker build -f deploy/Dockerfile -t roost .
# Any base with Python 3.11 or later and pip will do. Drivers need the same minor version.
ARG ROOST_BASE_IMAGE=python:3.11-slim
FROM ${ROOST_BASE_IMAGE}

ARG PIP_NO_CACHE_DIR=1
ARG PIP_DISABLE_PIP_VERSION_CHECK=1
ARG PIP_ROOT_USER_ACTION=ignore
USER root

COPY requirements.lock /opt/roost/
RUN python -m pip install --only-binary :all: -r /opt/roost/requirements.lock

# Roost's extras, separated by commas: aws, docker, gcp, kubernetes, serve.
ARG ROOST_EXTRAS=""
COPY pyproject.toml requirements-dev.lock deploy/install_extras.py /opt/roost/
RUN python /opt/roost/install_extras.py "${ROOST_EXTRAS}"

# Roost is pure Python, so it goes on the path as it is, and the build needs no build backend.
# With its metadata, an environment that asks for `roost` gets nothing from an index.
# A new volume takes its owner from the folder that it is mounted on.
COPY shared services /opt/roost/lib/
RUN python -m compileall -q /opt/roost/lib \
    && echo /opt/roost/lib > "$(python -c 'import site; print(site.getsitepackages()[0])')/roost.pth" \
    && version=$(python -c 'import roost; print(roost.__version__)') \
    && mkdir "/opt/roost/lib/roost-$version.dist-info" \
    && printf 'Metadata-Version: 2.1\nName: roost\nVersion: %s\n' "$version" > "/opt/roost/lib/roost-$version.dist-info/METADATA" \
    && printf '#!%s\nfrom roost_cli.main import main\n\nmain()\n' "$(command -v python)" > /usr/local/bin/roost \
    && chmod -R a+rX /opt/roost && chmod 755 /usr/local/bin/roost \
    && groupadd --gid 10001 roost && useradd --uid 10001 --gid 10001 --create-home roost \
    && chmod 755 /home/roost \
    && install -d -o 10001 -g 10001 -m 700 /var/lib/roost /var/lib/roost-redis

USER 10001:10001
WORKDIR /home/roost
ENV HOME=/home/roost ROOST_HOME=/var/lib/roost ROOST_KIT_WHEELS=/opt/roost/wheels
# GKE mounts the GPUs' driver here, and leaves it to the image to look for it.
ENV PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64
# This fails if the base's Python is in another user's private home, as in Ray's images.
RUN roost --version
CMD ["roost", "--help"]
