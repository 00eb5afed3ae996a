"""The steps that every load takes: `audit`, `assemble` and `finish`. They run no module's constructor.

`graphser._core.load` puts them in order, with those of `graphser._core.reconcile` between them.
"""
