"""This is the operator. It reads pods and Ray resources, and writes Events, reports and a Lease.

    handlers.py, informer.py -> cache.py -> operator.py -> one controller.py for each RayCluster

kopf's handlers and a periodic list fill one cache. `Operator.reconcile` compares that with the
controllers that are running, and each controller runs a scanner and keeps a LeaseReport.
`webhook/` stands apart from all that, and runs on every replica.
"""
