"""Runs a real Ray cluster on this machine, for the demo and the tests."""
