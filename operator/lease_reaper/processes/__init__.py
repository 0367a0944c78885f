"""/proc and signals, for the sidecar."""
