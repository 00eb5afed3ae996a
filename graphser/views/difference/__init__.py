"""The text of a diff.

A diff's fields match nodes by name, so a wrapper makes all that is inside it look removed and added. The text
compares the models without their wrappers instead, writes a line for each difference, and folds the lines.

- wrappers.py finds the wrappers that only one model has, and takes them out of its graph.
- lines.py writes the summary, and a line for each difference.
- hyperparameters.py writes the lines for a GP's constrained values.
- folding.py joins the lines that say the same about several paths.
"""
