"""Models whose data flow is stored as data: wired by hand, or traced from a model's `forward`.

A Network holds layers and tensors, as any module does, and its *wiring*: an ordered dict of *nodes*, each
with the `Step` that computes it, and the result to return. A step's arguments refer to earlier nodes by
`Value`. A call of the Network goes through the steps in order, and puts each node's value in place of its
`Value`s.

`trace` finds the wiring of an ordinary model. It calls the model on proxies, which write down every call,
once in evaluation and once in training mode. It merges these two *recordings* into one wiring that reads the
modules' `training` flags, and compares the result with the model.

| file | job |
|---|---|
| `network.py` | the class: adding nodes, and asking about them |
| `steps.py` | the wiring, as data |
| `running.py` | runs the steps |
| `cutting.py` | finds the steps that some nodes need, for `cut` and `value` |
| `scope.py` | the layers and tensors that steps refer to by path |
| `ops.py`, `split.py`, `windows.py` | graphser's own functions and layers that steps may call |
| `tracing.py` | `trace`, from start to end |
| `recorder.py` | makes one recording, with `proxies.py`, `leaves.py` and `assertions.py` |
| `merging.py` | merges the recordings of the two modes |
| `example_runs.py` | runs a model without changing it, and compares outputs; the rewrites use it too |

Files store the names in `_core/trust/table/network.txt` and the fields of those classes, so they never move.
"""

from graphser.network.network import Network
from graphser.network.tracing import trace

__all__ = ["Network", "trace"]
