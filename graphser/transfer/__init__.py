"""Weights without their model: from graphser's files and other tools', as a dict or into a built model.

`sources` opens a file of any kind, `finding` finds its `weights`, and `stored` reads one value of them.
`reading` and `filling` are the public functions, the latter with `renaming`, `adaptation`, `matching` and
`report`.
"""
