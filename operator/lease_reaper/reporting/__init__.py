"""Metrics, HTTP routes, logs, tables and JSON."""
