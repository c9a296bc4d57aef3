# One image for the server and the nodes. From the repository's root:
#   docker build -f deploy/Dockerfile -t skerry:cuda .
#   docker build -f deploy/Dockerfile -t skerry:cpu --build-arg DEVICE=cpu .
ARG DEVICE=cuda

FROM python:3.11-slim-bookworm AS base
# NCCL loads the verbs libraries at run time, and without them finds no InfiniBand.
# The compiler is for train.compile.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        curl g++ ibverbs-providers ibverbs-utils libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/skerry/bin:$PATH PIP_NO_CACHE_DIR=1
RUN python -m venv /opt/skerry
COPY constraints.txt /opt/skerry/

FROM base AS cpu
RUN pip install -c /opt/skerry/constraints.txt --no-deps \
        --index-url https://download.pytorch.org/whl/cpu torch

# torch's wheels bring CUDA and NCCL, and the container runtime brings the driver.
FROM base AS cuda
RUN pip install -c /opt/skerry/constraints.txt torch
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
RUN --mount=type=bind,target=/src pip install -c /opt/skerry/constraints.txt '/src[all]'
RUN useradd --uid 10001 --user-group --create-home skerry \
    && install -d -o skerry -g skerry /var/lib/skerry
USER 10001:10001
WORKDIR /home/skerry
ENV SKERRY_HOME=/var/lib/skerry SKERRY_SERVE_HOST=0.0.0.0
EXPOSE 8470
# Asks Ray in a container that is given SKERRY_NODE_HEALTH_PORT, and otherwise the server.
HEALTHCHECK --interval=15s --timeout=10s --start-period=2m \
    CMD curl -fsS --noproxy '*' -o /dev/null \
        "http://127.0.0.1:${SKERRY_NODE_HEALTH_PORT:-${SKERRY_SERVE_PORT:-8470}}${SKERRY_NODE_HEALTH_PORT:+/api}/healthz"
ENTRYPOINT ["skerry"]
CMD ["serve"]
