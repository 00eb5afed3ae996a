"""Ways to look at a graph. None of them imports what a file names.

Each view takes the `Graph` of a file or of a live model, and turns it into text or a picture.

| start at | for |
|---|---|
| `overview/` | the tree that `graphser inspect` prints, and a `Graph` shows in a notebook |
| `describing.py` | `describe`, a GP as a formula; `graphser.description` does the work |
| `comparing.py` | `diff` |
| `plotting.py` | `plot` |
| `source.py` | `to_python` |
| `reading.py` | shared: gets the graph, and reads a Network's steps from it |
| `summary.py` | shared: writes a call or a value in short, and counts parameters |
"""
