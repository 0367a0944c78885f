"""The injector, the sidecar and the operator must agree on these names, across releases too."""

import hashlib

SIDECAR_NAME = "lease-reaper"
SIDECAR_LABEL = "leasereaper.dev/sidecar"
# On a pod that has asked the webhook for a sidecar, and got none: the reason.
SKIPPED_ANNOTATION = "leasereaper.dev/sidecar-skipped"
# Clear of Ray's 8080, 8265 and 52365, of Serve's 8000, and of KubeRay's collector on 8084.
SIDECAR_PORT = 8091
# On the operator: what a sidecar may do.
POLICY_ROUTE = "/policy"


def key_digest(key: str) -> str:
    """What `/policy` tells a sidecar of the key to its `/findings`. Any pod may learn this."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
