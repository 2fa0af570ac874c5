# Any Debian image with Python 3.11 and its venv module will do.
ARG BASE_IMAGE=python:3.11-slim-bookworm


# sagemaker-training and its inotify-simple ship no wheels. The C compiler stays in this stage.
FROM ${BASE_IMAGE} AS toolkit
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# Debian's own Python keeps its headers in a separate package; the python images have them already.
RUN apt-get -o Acquire::Retries=5 update \
    && DEBIAN_FRONTEND=noninteractive apt-get -o Acquire::Retries=5 install --yes --no-install-recommends \
        gcc libc6-dev $(test "$(command -v python3)" != /usr/bin/python3 || echo python3-dev)
COPY container/requirements.txt /tmp/
RUN python3 -m venv /build \
    && /build/bin/pip install --constraint /tmp/requirements.txt pip setuptools \
    && /build/bin/pip wheel --constraint /tmp/requirements.txt --no-deps --no-build-isolation \
        --wheel-dir /wheels sagemaker-training inotify-simple


# A stage of its own, so that a change to the source rebuilds only the last layer of an image.
FROM toolkit AS package
COPY pyproject.toml setup.py README.md /source/
COPY train /source/train
# A wheel builds without its native kernels if they fail to compile. An image must not.
RUN /build/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /package /source \
    && python3 -m zipfile --list /package/*.whl | grep -q '_kernels.*[.]so'


FROM ${BASE_IMAGE} AS runtime
# pip stays on the path, since a job installs a user's requirements.txt.
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 \
    MLFLOW_DISABLE_TELEMETRY=true
COPY container/requirements.txt /opt/tapetrain/
RUN --mount=type=bind,from=toolkit,source=/wheels,target=/wheels \
    python3 -m venv /opt/venv \
    && pip install --no-deps --only-binary :all: --find-links /wheels --requirement /opt/tapetrain/requirements.txt
# `serve` listens here, or on the port that a SageMaker inference pipeline names.
EXPOSE 8080
LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
# Exec form: the job is PID 1, so it gets the SIGTERM that tells it to save a checkpoint.
ENTRYPOINT ["/opt/venv/bin/tapetrain"]
# SageMaker passes this argument itself, but the local mode of its newer SDK does not.
CMD ["train"]


FROM runtime AS cpu
COPY container/compose_job.py /opt/tapetrain/
RUN --mount=type=bind,from=package,source=/package,target=/package \
    pip install --no-deps /package/*.whl && pip check


# The last stage is the default target. The driver comes from the host.
FROM runtime AS gpu
COPY container/requirements-gpu.txt /opt/tapetrain/
# TensorFlow does not search every one of these wheels' folders; it misses NVRTC.
RUN pip install --no-deps --only-binary :all: --requirement /opt/tapetrain/requirements-gpu.txt \
    && mkdir /opt/cuda-libraries \
    && ln -s /opt/venv/lib/python3*/site-packages/nvidia/*/lib/*.so* /opt/cuda-libraries/
# Some hosts mount the driver under /usr/local/nvidia.
ENV LD_LIBRARY_PATH=/opt/cuda-libraries:/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY container/compose_job.py /opt/tapetrain/
RUN --mount=type=bind,from=package,source=/package,target=/package \
    pip install --no-deps /package/*.whl && pip check
