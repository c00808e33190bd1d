# Build from the repository's root: docker build -f docker/Dockerfile -t trt-collectives .
ARG BASE=python:3.11.7-slim-bookworm
FROM ${BASE}

# The compiler stays in the image: on a GPU some of torch's own ops are Triton kernels, which need one when they first run.
# Debian keeps only the latest version of each package, so it cannot be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 runner

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRT_COLLECTIVES_REQUIRE_PLUGINS=1
WORKDIR /source
COPY . .
# No driver is visible while an image is built, so the headers have to be asked for. constraints.txt has the versions.
# hadolint ignore=DL3013
RUN TRT_COLLECTIVES_DOWNLOAD_HEADERS=1 pip install --no-cache-dir -c constraints.txt ".[tensorrt,demo]" pytest \
    && rm -rf build

# Away from the package's sources, which would hide the installed one.
WORKDIR /home/runner
COPY examples examples
COPY tests tests
COPY pyproject.toml ./
USER 1000
CMD ["mpirun", "--host", "localhost:2", "-n", "2", "--bind-to", "none", "trt-collectives", "demo"]
