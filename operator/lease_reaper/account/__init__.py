"""Works out who holds each part of a node's resources, and who waits for them. It only reads.

`snapshot.py` is one node at one moment, with the reads that can follow from it. `balance.py` adds
up the node's dump, and `unlisted_workers.py` accounts for the workers that the dump leaves out.
`node.py` draws up the account itself, which `gpus` and the metrics both show.
"""
