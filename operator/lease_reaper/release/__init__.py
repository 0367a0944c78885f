"""Ends a healthy actor or placement group, because a person has asked for that.

Only the command line may import this package, so the operator and the sidecar can never call it.
`steps.py` has the order of events, and is the file to read first.
"""
