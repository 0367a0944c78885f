"""Sees the processes of the sidecar's PID namespace through /proc, and signals them."""
