"""The sidecar scans the one raylet in its PID namespace, and sees that raylet's processes."""
