"""The engine for the one raylet in this PID namespace, and the filter that injects it."""
