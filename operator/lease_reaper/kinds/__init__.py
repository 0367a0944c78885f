"""The kinds of finding. Each has one file, with its reads, its proof, its grace and its remedy.

A kind only reads and judges. `kind.py` is the interface, and `registry.py` lists every kind.
"""
