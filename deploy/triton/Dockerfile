# Triton with the lab model, for a GPU or a CPU. The build context is the repository root.
FROM nvcr.io/nvidia/tritonserver:26.07-py3

# The base image's PYTHONPATH contains DALI's copies of numpy and other packages, which would shadow those in /opt/lab.
# NVIDIA's images use PIP_CONSTRAINT to pin the system Python's packages.
ENV PYTHONPATH="" PIP_CONSTRAINT=""
# The Python backend uses the site-packages of the first Python on PATH.
RUN python3 -m virtualenv /opt/lab
ENV PATH=/opt/lab/bin:$PATH

WORKDIR /opt/markprobe
COPY pyproject.toml constraints.txt deploy/list_dependencies.py deploy/triton/requirements.txt ./
# requirements.txt pins numpy 1, which NVIDIA also installs for this backend.
# The lab does not import diptest, which has no Linux aarch64 wheel.
RUN python3 list_dependencies.py local > dependencies.txt \
    && sed --in-place '/^numpy==/d; /^diptest/d' constraints.txt dependencies.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement dependencies.txt --requirement requirements.txt

COPY README.md LICENSE ./
COPY protos protos
COPY probe_service probe_service
COPY analysis_service analysis_service
COPY client client
RUN pip install --no-cache-dir --no-deps . \
    && install --directory --owner 1000 --group 1000 /cache
# COPY preserves file modes, so after a checkout with umask 077 only the owner can read these files.
COPY --chown=1000:1000 deploy/health.py ./
COPY --chown=1000:1000 deploy/triton/models /models

ENV HOME=/cache HF_HOME=/cache/huggingface
USER 1000:1000
CMD ["tritonserver", "--model-repository=/models", "--allow-http=false"]
