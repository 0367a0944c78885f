"""Puts names to a node's balance: who holds each part of a resource.

`cluster.py` makes the reads for `lease-reaper gpus`, and `node.py` draws up one node's account.
`shares.py` has the same in bare sums, for the metrics. Nothing here waits out a grace, or acts.
"""
