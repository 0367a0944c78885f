"""The LeaseReport resource, in which the operator stores its results for one RayCluster.

Start with `models.py`, which defines the stored format. `build.py`, `conditions.py` and
`history.py` fill in a report, and `store.py` writes it to the API server. `display.py` and
`audit_report.py` print reports for `lease-reaper report`.
"""
