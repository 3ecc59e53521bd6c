"""The fused kernels for NVIDIA cards, in Mosaic GPU. Read `backend.py` first.

A launch multiplies two matrices, the batch's rows and a block of classes, and never stores the result. Each
program *holds* some rows of one matrix and *streams* the other past them, a tile at a time.
"""
