"""The fused kernels for NVIDIA cards, in Mosaic GPU. Read `backend.py` first.

A launch multiplies two matrices, the batch's rows and a block of classes, and never stores the result. Each
program *holds* some rows of one matrix and *streams* the other past them, a tile at a time.

The package's other words:

- A *launch* is one call of a kernel, and a *program* is one thread block of its grid.
- A *warpgroup* is 128 threads that make a matrix product together. A program has one or several.
- A *share* is the part of the streamed matrix that one program visits.
- A *strip* is 64 columns of a tile of products: as many as go through the link at once.
- A *step* is one load of operands into shared memory. A tile takes one, or if the dim is large, several.
- A side's *vectors* are its arrays with one number for each row or class, such as `time` and `scale`.
- A matrix's *terms* are bfloat16 matrices that add up to it: see `products.split`.
"""
