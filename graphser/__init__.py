"""Save a PyTorch or GPyTorch model as constructor calls plus values, and rebuild it without pickle.

>>> graphser.save(model, "model.gser")
>>> model = graphser.load("model.gser", freeze=True, unlock="fc")

Names are imported on first use, so that looking at a file does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphser.errors import FormatError as FormatError

__version__ = "0.1.0"

_HOMES = {
    "errors": ["FormatError", "GraphserError", "RestoreError", "SaveError", "UntrustedError"],
    "api": ["dumps", "inspect", "load", "loads", "rebuild", "save"],
    "recording": ["register"],
    "graph": ["Graph", "NodeDescriptor", "NodePointer", "ParamPointer", "SplitDescriptor"],
    "manager": ["GraphManager"],
    "network": ["Network", "trace"],
    "views.plotting": ["plot"],
    "views.comparing": ["diff"],
    "views.source": ["to_python"],
    "repository": ["Repository"],
    "selection": ["select_kernel"],
    "dynamic_optimizer": ["DynamicOptimizer"],
    "prediction": ["autoflow", "predict"],
    "pickling": ["portable"],
    "background": ["save_async"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in ("distributed", "lightning"):
        return importlib.import_module(f"graphser.{name}")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'graphser' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"graphser.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
