# Build from the repository's root. The defaults are for GPUs; pipelines need the CUDA toolkit.
#   docker build -f k8s/Dockerfile -t volery:0.2.0-gpu .
#   docker build -f k8s/Dockerfile -t volery:0.2.0-cpu --build-arg BASE=ubuntu:24.04 --build-arg TORCH=cpu .
ARG BASE=nvidia/cuda:13.0.0-devel-ubuntu24.04
FROM ${BASE}
ARG TORCH=cu130

# Kernels and pipelines are compiled on the node that runs them. KubeRay's probes use wget.
RUN apt-get update -q \
    && DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/volery \
    && useradd --create-home --uid 10001 volery \
    && install --directory --owner 10001 --group 0 --mode 775 /cache
ENV PATH=/opt/volery/bin:$PATH PIP_NO_CACHE_DIR=1

# Ray's version is the manifest's.
COPY constraints.txt k8s/base/rayservice.yaml /tmp/pins/
RUN version=$(sed -n 's/^ *rayVersion: "\(.*\)"$/\1/p' /tmp/pins/rayservice.yaml) \
    && pip install -c /tmp/pins/constraints.txt --index-url "https://download.pytorch.org/whl/${TORCH}" torch \
    && pip install "ray[serve]==${version:?}"

COPY . /tmp/volery
RUN pip install -c /tmp/pins/constraints.txt /tmp/volery && rm -rf /tmp/volery /tmp/pins

ENV HF_HOME=/cache/huggingface VOLERY_CACHE=/cache/volery TRITON_CACHE_DIR=/cache/triton \
    RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0 TOKENIZERS_PARALLELISM=false
USER 10001
WORKDIR /home/volery
