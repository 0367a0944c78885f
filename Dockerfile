# One image for the operator, the sidecar and the CLI. There is no Ray in it.
# The base needs python3 (3.11 or later) with its venv module.
ARG BASE_IMAGE=python:3.13-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/lease-reaper
COPY requirements/runtime.txt /src/requirements.txt
RUN /opt/lease-reaper/bin/pip install --no-deps --requirement /src/requirements.txt
COPY pyproject.toml README.md LICENSE /src/
COPY operator /src/operator
RUN /opt/lease-reaper/bin/pip install --no-deps /src \
    && /opt/lease-reaper/bin/pip uninstall --yes pip

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="ray-lease-reaper" \
      org.opencontainers.image.description="Finds and frees the GPUs that Ray leaks after a GCS failover." \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/lease-reaper /opt/lease-reaper
ENV PATH=/opt/lease-reaper/bin:/usr/local/bin:/usr/bin:/bin
USER 65532:65532
ENTRYPOINT ["lease-reaper"]
CMD ["--help"]
