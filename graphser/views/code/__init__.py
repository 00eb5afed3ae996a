"""Writes a graph as a Python script, for `to_python`.

The script is never run. Instead each statement is also carried out in a *dry run*, whose modules are thus
what the script would have built so far. Comparing them with the saved nodes tells what to write next:

1. Write the root's constructor call, and run the constructor. A module that has no call, or whose class is
   not trusted, starts as a *blank*: an empty instance.
2. Go down the tree. Keep the children that a constructor has made, if they will do. Make the rest as in 1.
3. Write a statement for each tensor, mode, hook and attribute that still differs.

| file | job |
|---|---|
| `writer.py` | steps 1 and 2; start here |
| `tensors.py`, `attributes.py`, `hooks.py` | step 3 |
| `wiring.py` | a Network's `input`, `add`, `split` and `output` calls |
| `libraries.py` | what is particular to transformers, PEFT, Lightning and GPyTorch |
| `editor.py` | one statement about one module, written and carried out |
| `expressions.py` | a stored value as an expression |
| `dry_run.py` | the modules built so far, and their comparison with what was saved |
| `chance.py` | whether a constructor makes random choices |
| `stored.py` | questions about the graph |
| `script.py`, `imports.py` | source as a tree, its layout, and its imports |
| `errors.py` | refusals |
"""
