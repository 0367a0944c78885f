"""Turns a scanner's status and events into metrics, HTTP routes, logs, tables and JSON."""
