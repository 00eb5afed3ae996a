"""Keeps many models in one SQLite file, under keys and with versions.

Storing a model makes the graph that `save` would, and writes it as one *entry*: a version of a key. The
tensors' bytes are cut into *chunks*, which lie under their digests, so equal tensors are stored once. Tags
and class names become *labels*, which `find` searches without building anything. Loading reads the graph
back, and hands it to `graphser.load`.

Damage gives an error, never a wrong answer. Checksums cover what is stored, and every look-up is answered
twice, from separate indexes.

| file | job |
|---|---|
| `repository.py` | `Repository`: the public methods, and the checks of their arguments. Start here |
| `entries.py`, `chunks.py` | write, read and delete one version, and its tensors |
| `catalog.py` | answers which keys, versions and labels there are |
| `finding.py`, `verifying.py` | the work of `find`, and of `graphser verify` |
| `database.py`, `schema.py` | the connection with its transactions, and the tables |
| `keys.py`, `settings.py` | compute a model's automatic key; only these import torch |
| `outlines.py`, `former_keys.py` | keep the keys valid that release 1 gave to models with lambdas |
"""

from graphser.repository.repository import Repository

__all__ = ["Repository"]
