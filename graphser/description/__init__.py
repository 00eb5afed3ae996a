"""A GP in a statistician's terms, read off its graph.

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
