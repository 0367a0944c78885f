"""The operator. It reads pods and Ray resources, and writes Events, LeaseReports and a Lease.

    handlers.py, informer.py -> cache.py -> operator.py -> cluster.py, for each RayCluster

kopf's handlers and a periodic list fill one cache. `Operator.reconcile` starts and stops
controllers so that each RayCluster in the cache has one. Each controller runs a scanner and keeps
the cluster's LeaseReport up to date.
"""
