"""Defines the names that the injector, the sidecar and the operator must agree on.

A sidecar may run beside an operator of another release, so these values must not change.
"""

import hashlib

SIDECAR_NAME = "lease-reaper"
SIDECAR_LABEL = "leasereaper.dev/sidecar"
# The webhook sets this annotation on a pod that asked for a sidecar and did not get one. The value
# is the reason.
SKIPPED_ANNOTATION = "leasereaper.dev/sidecar-skipped"
# This port avoids Ray's 8080, 8265 and 52365, Serve's 8000, and 8084 of KubeRay's collector.
SIDECAR_PORT = 8091
# The operator's HTTP route at which a sidecar asks what it may do.
POLICY_ROUTE = "/policy"


def key_digest(key: str) -> str:
    """Return the SHA-256 digest of the key that unlocks the names in a sidecar's `/findings`.

    Any pod can call the operator's `/policy`, so that route gives sidecars this digest and never
    the key.
    """
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
