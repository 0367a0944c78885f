"""Provides the clients for a Ray cluster's GCS, raylets, workers and dashboard agents.

The clients do not need Ray to be installed, and are not tied to one version of Ray. Start with
`client.py`, which combines them. Only `kill.py` changes anything in a cluster.

The GCS is the server on the head node that keeps the cluster's tables. A raylet is the process on
each node that leases workers to actors and tasks. A raylet's "dump" is the file `debug_state.txt`,
in which the raylet lists its leases, by default every 10 seconds. The numbered safety rules are in
docs/safety.md.
"""
