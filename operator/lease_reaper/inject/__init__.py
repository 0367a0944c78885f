"""Adds the sidecar to Ray's pods. It needs no cluster, and reads none.

`pod.py` builds the sidecar, with `amounts.py` and `identity.py`, for the webhook and for
`lease-reaper inject` alike. The other modules are the command's: they find the pod templates in
manifests, and write the change into the text.
"""
