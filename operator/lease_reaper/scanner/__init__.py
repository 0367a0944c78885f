"""The loop that the commands, the operator and the sidecar all run.

`cluster.py` scans a cluster, and `node.py` checks one node by giving its snapshot to the kinds.
`tracker.py` follows each finding through its grace period, and `reap.py` is the only code that
acts on one. The other modules schedule the checks, limit the kills and count the results.
"""
