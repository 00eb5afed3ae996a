"""Describes a GP in a statistician's terms, from its graph.

`processes.py` finds each GP with its kernels, means and likelihood. `lines.py` writes a labelled line for
each of those, in which `formulas.py` spells out the modules with their constrained values.

No class that a graph names is imported, so nothing needs trust. torch is imported only to read a value.

| module | job |
|---|---|
| `nodes.py` | reads a node, and tells a kernel, a mean, a likelihood and a GP apart |
| `hyperparameters.py` | finds the constrained value of each parameter |
| `value_text.py` | writes values to three significant digits |
| `formulas.py` | writes a kernel, mean, prior or transform as a formula |
| `processes.py` | finds the GPs in a graph, and the nodes that belong to each |
| `lines.py` | writes the labelled lines that `describe` prints |
"""
