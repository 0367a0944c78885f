"""Each kind of finding has one file here, with its reads, its proof, its grace and its remedy.

A check only reads and judges. `lists.py` says which checks the operator and the sidecar run.
"""
