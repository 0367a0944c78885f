# Ray with Serve, for `make kuberay`.
FROM localhost/ray:test
USER 0
COPY requirements/ray-libraries.txt /constraints.txt
RUN pip install --no-cache-dir --constraint /constraints.txt "ray[serve]"
USER 1000:100
