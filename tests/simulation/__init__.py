"""The whole operator on a virtual clock: two replicas, sidecars, an API server and a model of Ray.

`platform.py` puts them together, `faults.py` is what goes wrong, `invariants.py` what must hold.
"""
