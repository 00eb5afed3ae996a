"""Weights without their model: from graphser's files and other tools', as a dict or into a built model.

`sources` opens a file of any kind, `weights` finds the state dict in it, and `stored` reads one value.
`reading` and `filling` are the public functions, the latter with `renaming` and `report`.
"""
