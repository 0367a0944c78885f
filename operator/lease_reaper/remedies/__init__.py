"""The remedies: the only code that changes anything in a Ray cluster or signals a process.

Each file has one remedy. A kind names one in its evidence, and only `scanner/reap.py` sends it.

Ray has three more calls that look like cures: `ReleaseUnusedActorWorkers`, `ReleaseUnusedBundles`
and `CancelLeasesWithResourceShapes`. Each of them can end healthy work, so none is ever called.
"""
