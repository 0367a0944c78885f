"""Says what a check may read of a Ray cluster, and how long each answer may be reused.

A `Session` holds the reads that all nodes share, and a `Look` those of one node and one dump.
"""
