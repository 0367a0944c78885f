"""The optional admission webhook, which adds the sidecar to a Ray pod when the pod is created.

    server.py (kopf) -> admission.py -> obstacles.py and quotas.py, then inject/pod.py

A Ray pod matters more than its sidecar. So the API server ignores the webhook if it fails or is
slow, and the webhook never denies a request. If the sidecar might keep a pod from starting, the pod
gets no sidecar. The webhook runs on every replica, whether it leads or not.
"""
