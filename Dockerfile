# An image with ACCL and torch, and no compiler. docs/getting-started/install.md describes it.
#
#   docker build -t accl .
#   docker run --rm --gpus all accl accl doctor
ARG PYTHON=3.12
ARG TORCH=2.16.0

FROM --platform=linux/amd64 mambaorg/micromamba:2 AS wheel
ARG PYTHON
ARG TORCH
USER root
COPY . /source
RUN /source/tools/build-wheels --python "$PYTHON" --torch "$TORCH" --out /wheels

FROM --platform=linux/amd64 python:${PYTHON}-slim
ARG TORCH
# ACCL loads these at run time, if there are RDMA devices.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir "torch==$TORCH"
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/*.whl
# For NVIDIA's container runtime: the driver, and NVML.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /workspace
CMD ["accl", "info"]
