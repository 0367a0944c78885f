"""Reads the processes of the sidecar's PID namespace from /proc, and sends signals to them."""
