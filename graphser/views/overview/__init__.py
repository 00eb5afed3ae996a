"""The overview of a graph, which `graphser inspect` prints and a `Graph` shows in a notebook.

It is made from the header alone, without torch. The nodes are arranged as a tree. Among each node's children,
runs of equal subtrees are folded into one, which is written once. Totals and sizes follow the tree.

| module | job |
|---|---|
| `report.py` | puts the parts together; start here |
| `branches.py` | arranges the nodes as a tree |
| `differences.py` | finds what two subtrees differ in |
| `runs.py` | folds siblings into runs |
| `tree.py` | writes a line for each run |
| `values.py` | writes the entries that are no nodes |
| `sizes.py` | finds where the bytes are |
| `layout.py` | makes lines safe to print, and wraps them |
| `foreign.py` | lists another tool's file, which has tensors and no nodes |
"""
