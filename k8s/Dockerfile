# From the repository root: docker build -f k8s/Dockerfile -t headrace .
# CPU and GPU pods use the same image: the torch wheel installs the CUDA libraries, and the Ray wheel HAProxy.
FROM python:3.14-slim-trixie

# Triton builds its kernel launcher with a C compiler at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

# Install into the system Python: KubeRay starts Ray from a login shell, which resets a virtual environment's PATH.
WORKDIR /src
COPY uv.lock pyproject.toml README.md LICENSE config.yaml ./
RUN pip install --no-cache-dir uv \
    && uv export --quiet --locked --no-default-groups --no-emit-project --output-file requirements.txt \
    && uv pip install --system --no-cache --compile-bytecode --requirement requirements.txt
COPY headrace.py ./
COPY actors actors
COPY serve_app serve_app
RUN uv pip install --system --no-cache --compile-bytecode --no-deps . \
    && useradd --uid 1000 --create-home headrace && install -d -o 1000 /cache /kernel-cache

USER 1000
WORKDIR /home/headrace
# /cache may be shared by pods. /kernel-cache must not be: concurrent compiles fail on NFS with EBUSY or ESTALE.
# Some clusters mount the GPU driver under /usr/local/nvidia.
ENV HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/kernel-cache/triton \
    NUMBA_CACHE_DIR=/kernel-cache/numba \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    RAY_USAGE_STATS_ENABLED=0
