"""Save a PyTorch or GPyTorch model as constructor calls plus values, and rebuild it without pickle.

>>> graphser.save(model, "model.gser")
>>> model = graphser.load("model.gser", freeze=True, unlock="fc")

Names are imported on first use, so that looking at a file does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from graphser._core import collector_paused, interruptible

if TYPE_CHECKING:
    from graphser.api import apply as apply
    from graphser.api import dumps as dumps
    from graphser.api import inspect as inspect
    from graphser.api import load as load
    from graphser.api import loads as loads
    from graphser.api import rebuild as rebuild
    from graphser.api import save as save
    from graphser.background import save_async as save_async
    from graphser.checkpoints import Checkpoints as Checkpoints
    from graphser.dynamic_optimizer import DynamicOptimizer as DynamicOptimizer
    from graphser.errors import FormatError as FormatError
    from graphser.errors import GraphserError as GraphserError
    from graphser.errors import RestoreError as RestoreError
    from graphser.errors import SaveError as SaveError
    from graphser.errors import UntrustedError as UntrustedError
    from graphser.graph import Graph as Graph
    from graphser.graph import NodeDescriptor as NodeDescriptor
    from graphser.graph import NodePointer as NodePointer
    from graphser.graph import ParamPointer as ParamPointer
    from graphser.graph import SplitDescriptor as SplitDescriptor
    from graphser.manager import GraphManager as GraphManager
    from graphser.network import Network as Network
    from graphser.network import trace as trace
    from graphser.pickling import portable as portable
    from graphser.prediction import autoflow as autoflow
    from graphser.prediction import evaluate as evaluate
    from graphser.prediction import predict as predict
    from graphser.recording import register as register
    from graphser.repository import Repository as Repository
    from graphser.selection import select_kernel as select_kernel
    from graphser.transfer.filling import load_into as load_into
    from graphser.transfer.reading import state_dict as state_dict
    from graphser.views.comparing import diff as diff
    from graphser.views.describing import describe as describe
    from graphser.views.plotting import plot as plot
    from graphser.views.source import to_python as to_python

__version__ = "0.1.0"

_HOMES = {
    "errors": ["FormatError", "GraphserError", "RestoreError", "SaveError", "UntrustedError"],
    "api": ["apply", "dumps", "inspect", "load", "loads", "rebuild", "save"],
    "recording": ["register"],
    "graph": ["Graph", "NodeDescriptor", "NodePointer", "ParamPointer", "SplitDescriptor"],
    "manager": ["GraphManager"],
    "network": ["Network", "trace"],
    "views.plotting": ["plot"],
    "views.comparing": ["diff"],
    "views.describing": ["describe"],
    "views.source": ["to_python"],
    "repository": ["Repository"],
    "selection": ["select_kernel"],
    "dynamic_optimizer": ["DynamicOptimizer"],
    "prediction": ["autoflow", "evaluate", "predict"],
    "pickling": ["portable"],
    "background": ["save_async"],
    "checkpoints": ["Checkpoints"],
    "transfer.reading": ["state_dict"],
    "transfer.filling": ["load_into"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in ("distributed", "lightning", "rules"):
        return importlib.import_module(f"graphser.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'graphser' has no attribute {name!r}")
    globals()[name] = getattr(_import(_HOME_OF[name]), name)
    return globals()[name]


@interruptible
def _import(home: str) -> Any:
    # Right after `import torch`, the objects that an import makes can set off a full collection of 100 ms.
    with collector_paused():
        return importlib.import_module(f"graphser.{home}")


def __dir__() -> list[str]:
    return __all__
