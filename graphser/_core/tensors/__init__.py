"""Tensors and their memory: what they share, how they lie in a file, and where a load puts them.

A save gathers tensors in a `table`, and `layout` then turns them into blocks. A load makes them from those
blocks in a `store`, as its `placement` says. `geometry` and `memory` serve both, and
so does `staging`, for a GPU.
"""
