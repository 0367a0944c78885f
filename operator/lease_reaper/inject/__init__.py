"""Adds the sidecar container to Ray's pods. This package never contacts a cluster.

The admission webhook and the command `lease-reaper inject` share three modules: `pod.py` builds the
sidecar, `amounts.py` chooses its requests and limits, and `identity.py` chooses its user and
security context. `fields.py` has the helpers that read and write a manifest's fields.

The other modules serve only the command. `manifests.py` splits a file into documents,
`resources.py` finds the pod templates in a document, and `outline.py` and `splice.py` write the
change into the original text.
"""
