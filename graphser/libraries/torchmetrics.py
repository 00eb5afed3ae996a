"""TorchMetrics, whose metrics are children of most Lightning modules."""

from typing import Any

from torchmetrics import Metric

from graphser.rules import on_fill, on_save, replace_pickling

replace_pickling(Metric)


@on_save(Metric)
def leave_out_wrapped_methods(metric: Metric, state: dict[str, Any]) -> None:
    """These closures would tie the file to the source of this release."""
    for name in ("update", "compute", "_update_signature"):
        state.pop(name, None)


@on_fill(Metric)
def wrap_methods(metric: Metric) -> None:
    if "update" not in vars(metric):
        Metric.__setstate__(metric, {})
