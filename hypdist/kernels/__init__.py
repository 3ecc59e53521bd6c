"""One device's share of the loss and of top-k: the tiled log-sum-exp, its gradients, and the best classes.

The logits are a matrix of the batch's rows × classes, which is never formed whole. A device has a *shard* of
the classes. It hands them to a backend (XLA, or a GPU or TPU kernel) one *block* at a time, and the backend
computes a block one *tile* at a time. Combining the shards' results is left to `hypdist.losses`.

Read `tile.py` for the mathematics, `stream.py` for the loop over blocks, and `selection.py` for the choice of
a backend.
"""
