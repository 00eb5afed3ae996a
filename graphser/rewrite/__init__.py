"""Rewrites of what a model computes: folded batch norms, and dense prediction."""
