"""Tensors and their memory: what they share, how they lie in a file, and where a load puts them."""
