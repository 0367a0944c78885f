"""The opt-in webhook, which gives a Ray pod the sidecar as the pod is created.

    server.py (kopf) -> admission.py -> obstacles.py and quotas.py, then inject/pod.py

A Ray pod matters more than its sidecar. So the API server ignores a webhook that fails or is slow,
no request is ever denied, and a pod that the sidecar might keep from starting goes without one.
"""
