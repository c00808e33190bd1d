# Build from the repository's root: docker build -f docker/Dockerfile -t trt-collectives .
ARG BASE=python:3.11.7-slim-bookworm

FROM ${BASE} AS builder
# Debian keeps only the latest version of each package, so these cannot be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ git \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY constraints.txt ./
COPY docker/install-runtime.sh docker/
RUN docker/install-runtime.sh /opt/venv tensorrt

# The headers come from the release tag of the TensorRT that was just installed.
RUN release="$(/opt/venv/bin/python -c "from importlib.metadata import version; print(*version('tensorrt').split('.')[:2], sep='.')")" \
    && git clone --depth 1 --branch "v${release}" https://github.com/NVIDIA/TensorRT /opt/tensorrt
COPY . .
RUN TENSORRT_ROOT=/opt/tensorrt docker/build-wheel.sh /opt/venv /wheels

FROM ${BASE}
RUN useradd --create-home --uid 1000 runner
COPY --from=builder /opt/venv /opt/venv
COPY --from=builder /wheels /wheels
COPY --from=builder /source/examples /home/runner/examples
COPY --from=builder /source/tests /home/runner/tests
COPY --from=builder /source/pyproject.toml /home/runner/
ENV PATH=/opt/venv/bin:${PATH} \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRT_COLLECTIVES_REQUIRE_PLUGINS=1
USER 1000
WORKDIR /home/runner
CMD ["mpirun", "--host", "localhost:2", "-n", "2", "trt-collectives", "demo"]
