"""Saves and loads checkpoints from all ranks of `torch.distributed` together.

A save captures the object as an ordinary graph, in which each DTensor is a *placeholder*: a meta tensor that
is tagged with a key. Every rank writes its shards under those keys to a fresh folder. Then rank 0 commits
the graph, with a *manifest* that names that folder and says how the model was sharded.

A load rebuilds the graph on every rank, with the placeholders, and shards that model without values. It
allocates each rank's part, reads it from the folder, and puts it wherever a placeholder was.

| file | job |
|---|---|
| `saving.py` | `save`, step by step |
| `loading.py` | `load`, step by step |
| `filling.py` | the last steps of a load: allocate, read, and replace the placeholders |
| `shards.py` | a checkpoint's folder: its manifest, and writing, checking and reading the shards |
| `fsdp.py` | note how `fully_shard` was applied, and apply it so again |
| `reachable.py` | find an object's tensors, modules and optimizers, and replace tensors in it |
| `ranks.py` | run a step so that one rank's failure is raised on all |
| `devices.py` | choose a rank's device |

docs/reference/distributed.md is the manual.
"""

from graphser.distributed.loading import load
from graphser.distributed.saving import save

__all__ = ["load", "save"]
