"""The whole operator on a virtual clock: two replicas, sidecars, an API server and a model of Ray.

`platform.py` puts the parts together, `faults.py` makes things go wrong, and `invariants.py` checks
what must always hold.
"""
