# The image for kuberay.yaml. In the checkout: docker build --file deploy/Dockerfile --tag IMAGE .
FROM python:3.11-slim

# Triton compiles C when it first launches a kernel. Without the verbs libraries, NCCL takes TCP in place of InfiniBand
# or RoCE. KubeRay's probes, and the hook that drains a pod, use wget and procps.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        gcc libc6-dev libibverbs1 ibverbs-providers librdmacm1 procps wget \
    && rm -rf /var/lib/apt/lists/*

# PyTorch's wheels bring CUDA and NCCL. KubeRay submits jobs through the dashboard, which is in ray[default].
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir /source 'ray[default]==2.61.0'

# The driver comes from the node. Some clusters mount it here without telling the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
