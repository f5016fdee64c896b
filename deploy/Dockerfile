# The probe and analysis services, without torch. The build context is the repository root.
FROM python:3.12-slim AS dependencies

# diptest has no Linux aarch64 wheel, so pip compiles it on arm64.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# By default diptest is optimized for the build machine's CPU and links libgomp, which the final stage lacks.
ENV CMAKE_ARGS="-DDIPTEST_ENABLE_ARCH_FLAGS=OFF -DDIPTEST_DISABLE_OPENMP=ON"

WORKDIR /opt/markprobe
COPY pyproject.toml constraints.txt deploy/list_dependencies.py ./
# transformers provides the tokenizers for users' Triton models.
RUN python3 -m venv /opt/venv \
    && python3 list_dependencies.py triton anthropic gemini > dependencies.txt \
    && /opt/venv/bin/pip install --no-cache-dir --constraint constraints.txt --requirement dependencies.txt transformers

FROM python:3.12-slim

COPY --from=dependencies /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

WORKDIR /opt/markprobe
COPY pyproject.toml README.md LICENSE ./
COPY protos protos
COPY probe_service probe_service
COPY analysis_service analysis_service
COPY client client
RUN pip install --no-cache-dir --no-deps . \
    && install --directory --owner 1000 --group 1000 /data
# COPY preserves file modes, so after a checkout with umask 077 only the owner can read health.py.
COPY --chown=1000:1000 deploy/health.py ./

ENV HOME=/tmp MARKPROBE_HOME=/data
USER 1000:1000
CMD ["markprobe", "--help"]
