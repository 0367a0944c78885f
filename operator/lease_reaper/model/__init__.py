"""Defines what the reaper knows and concludes: facts, verdicts, findings and limits.

Everything here is pure. It does no I/O, and whatever needs the time is given it.
"""
