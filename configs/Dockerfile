# From the repository's root: docker build -f configs/Dockerfile -t warmfleet .
FROM python:3.13-slim
# Triton needs a C compiler, and KubeRay's probes need wget. The base image has Python's headers.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md constraints.txt /src/
COPY cluster /src/cluster
COPY compat /src/compat
COPY kernels /src/kernels
COPY router /src/router
COPY worker /src/worker
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src
# The driver is the node's, 580 or later. NVIDIA's runtime mounts these parts of it.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV RAY_USAGE_STATS_ENABLED=0
# At Ray's 15, any other busy process starves the replicas.
ENV RAY_worker_niceness=0
# Each request logs a line, and Ray rotates a replica's log only if this is set.
ENV RAY_ROTATION_MAX_BYTES=67108864
