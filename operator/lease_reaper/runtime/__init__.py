"""Provides helpers for time, asyncio tasks, signals and output streams.

Nothing in this package knows about Ray or Kubernetes.
"""
