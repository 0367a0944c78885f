"""Provides the clock, and helpers for asyncio. Nothing here knows of Ray or Kubernetes."""
