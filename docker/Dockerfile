# Targets: web, cpu-worker, gpu-worker and proxy. The context is the repository's root.
# Dependencies are installed before Coppice, so that a change to its code rebuilds only the last layers.

FROM python:3.12-slim-trixie AS wheel
WORKDIR /source
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY client/coppice client/coppice
COPY rollouts rollouts
COPY templates templates
COPY trainer trainer
COPY webapp webapp
RUN python -m pip wheel --no-deps --wheel-dir dist . \
    && python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
    && python -c "import tomllib; extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; \
print(*extras['bitsandbytes'], *extras['tensorboard'], *extras['wandb'], sep='\n')" > worker-requirements.txt


FROM python:3.12-slim-trixie AS cpu
ENV PATH=/opt/coppice/bin:$PATH COPPICE_HOME=/data PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
# A new volume takes the owner of the folder that it covers. Every image has this same user id.
RUN useradd --uid 10001 --create-home coppice \
    && install -d -o coppice -g coppice -m 700 /data /home/coppice/.cache
COPY --from=wheel /source/constraints.txt /source/requirements.txt /opt/
# PyPI's torch would bring several GB of CUDA libraries.
RUN python -m venv /opt/coppice \
    && /opt/coppice/bin/pip install -c /opt/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch \
    && /opt/coppice/bin/pip install -c /opt/constraints.txt -r /opt/requirements.txt
WORKDIR /home/coppice


FROM cpu AS web
COPY --from=wheel /source/dist /opt/dist
RUN pip install --no-deps /opt/dist/*.whl
USER 10001:10001
EXPOSE 8000
CMD ["coppice", "up", "--no-worker", "--host", "0.0.0.0"]


FROM cpu AS cpu-worker
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /source/worker-requirements.txt /opt/
RUN pip install -c /opt/constraints.txt -r /opt/worker-requirements.txt
COPY --from=wheel /source/dist /opt/dist
RUN pip install --no-deps /opt/dist/*.whl
USER 10001:10001
CMD ["coppice", "worker"]


# The devel image, because vLLM compiles kernels when it starts: with nvcc, gcc, ninja and Python's headers.
FROM nvidia/cuda:13.0.3-devel-ubuntu24.04 AS gpu-worker
ENV PATH=/opt/coppice/bin:$PATH COPPICE_HOME=/data PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
ENV COPPICE_VLLM_PYTHON=/opt/vllm/bin/python
# The driver's folders alone: the toolkit's libraries would shadow those that each torch comes with.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap build-essential ca-certificates ninja-build python3-dev python3-venv tzdata \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --create-home coppice \
    && install -d -o coppice -g coppice -m 700 /data /home/coppice/.cache
RUN python3 -m venv /opt/vllm \
    && /opt/vllm/bin/pip install --only-binary=vllm vllm==0.36.0
COPY --from=wheel /source/constraints.txt /source/requirements.txt /source/worker-requirements.txt /opt/
# A broadcast needs the same NCCL on both sides, and vLLM's torch is the newer.
RUN python3 -m venv /opt/coppice \
    && /opt/coppice/bin/pip install -c /opt/constraints.txt -r /opt/requirements.txt -r /opt/worker-requirements.txt \
    && /opt/coppice/bin/pip install --no-deps $(/opt/vllm/bin/pip freeze | grep ^nvidia-nccl-)
COPY --from=wheel /source/dist /opt/dist
RUN pip install --no-deps /opt/dist/*.whl
WORKDIR /home/coppice
USER 10001:10001
# NVIDIA's entry point prints a banner into the output of every command.
ENTRYPOINT []
CMD ["coppice", "worker"]


FROM caddy:2.11-alpine AS proxy
RUN chown -R 10001:10001 /config /data
COPY docker/Caddyfile /etc/caddy/Caddyfile
USER 10001:10001
