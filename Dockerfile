# The image that nodes run, and a launcher of its own. docs/docker.md explains the build arguments.
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS base
# A compiler, because torch.compile builds its kernels at run time.
ARG SYSTEM_PACKAGES="g++"
# NCCL loads libibverbs for InfiniBand and RoCE. Without it, it falls back to TCP in silence.
RUN packages="tini libibverbs1 ibverbs-providers ${SYSTEM_PACKAGES}"; \
    if ! dpkg -s ${packages} >/dev/null 2>&1; then \
      apt-get update \
      && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ${packages} \
      && rm -rf /var/lib/apt/lists/*; \
    fi
# It sees the base image's packages, so a PyTorch that is already there is not installed twice.
RUN python3 -m venv --system-site-packages /opt/venv
ENV PATH=/opt/venv/bin:${PATH} PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

FROM base AS build
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX PIP_TRUSTED_HOST
ARG EXTRAS="recipes streaming"
WORKDIR /source
COPY pyproject.toml README.md ./
RUN python -c 'import sys, tomllib; \
project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = [line for name in sys.argv[1:] for line in project["optional-dependencies"][name]]; \
print(*project["dependencies"], *extras, sep="\n")' ${EXTRAS} > requirements.txt
COPY trainer trainer
COPY components components
COPY launcher launcher
RUN pip wheel --no-deps --wheel-dir wheels .

FROM base
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX PIP_TRUSTED_HOST
ARG CONSTRAINTS=/opt/build/constraints.txt
# Gigabytes that depend on these two files alone, so a change of the code leaves them cached.
COPY constraints.txt /opt/build/
COPY --from=build /source/requirements.txt /opt/build/
RUN pip install --constraint "${CONSTRAINTS}" --requirement /opt/build/requirements.txt
# Any user may write the home folder, since `docker run --user` picks one that the image does not know.
RUN (getent passwd 1000 || useradd --uid 1000 --home-dir /home/trainer trainer) \
    && install -d -m 1777 /home/trainer /app
COPY --from=build /source/wheels /opt/build/
RUN pip install --no-deps --no-index /opt/build/*.whl

# Some clusters mount the GPU driver under /usr/local/nvidia, and leave it to the image to look there.
ENV HOME=/home/trainer USER=trainer PYTHONUNBUFFERED=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64
# A number, so that Kubernetes can tell that it is not root.
USER 1000:1000
WORKDIR /app
# tini passes SIGTERM on to the launcher, which saves before it exits, and reaps orphaned loader processes.
ENTRYPOINT ["tini", "-s", "--", "launcher"]
CMD ["--help"]
