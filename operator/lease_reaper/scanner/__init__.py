"""This is the loop that the CLI, the operator and the sidecar all run.

`cluster.py` scans a cluster, `node.py` looks at one node and hands its dump to the checks, and
`reap.py` is the only place that acts on what they find. The other modules keep time and count.
"""
