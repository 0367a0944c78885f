"""Healthy work, real leaks and faults, beside something that kills."""
