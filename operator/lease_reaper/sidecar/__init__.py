"""Implements the sidecar, which scans one Ray node from inside that node's pod.

The sidecar shares a PID namespace with the raylet. So, unlike the operator, it can see the node's
processes.
"""
