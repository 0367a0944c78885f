# Ray for the pod tier, under the uid and gid of Ray's own images.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
COPY requirements/dev.txt /constraints.txt
RUN python3 -m venv /opt/ray \
    && /opt/ray/bin/pip install --no-cache-dir --constraint /constraints.txt "ray[default]" \
    && /usr/sbin/useradd --create-home --uid 1000 --gid 100 ray
ENV PATH=/opt/ray/bin:/usr/bin:/bin
USER 1000:100
WORKDIR /home/ray
