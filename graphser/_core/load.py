"""How a load goes: six steps, each taken once. docs/internals/load.md follows an example through them."""

import contextlib
from collections.abc import Iterator

import torch

from graphser._core.capture.listening import recording_paused
from graphser._core.reconcile.survey import Survey, survey
from graphser._core.restore.assemble import Assembly, assemble
from graphser._core.restore.audit import audit
from graphser._core.restore.construction import Construction
from graphser._core.restore.finish import Restored, finish
from graphser._core.restore.plan import Plan
from graphser._core.restore.warnings import issue_warnings
from graphser._core.undo import interruptible
from graphser.errors import GraphserError, RestoreError, Unresolved
from graphser.graph import Graph
from graphser.options import LoadOptions


@interruptible
def restore_graph(graph: Graph, options: LoadOptions) -> Restored:
    """Rebuild the saved object. Options that change it afterwards, such as `freeze`, are the caller's."""
    graph.source.require_blocks()  # before the limits are set by their sizes
    with _errors_explained(graph), recording_paused(), torch.inference_mode(False):
        plan = audit(graph, options)  # what to load, and whether it is trusted; fixed from here on
        work = survey(plan)  # the nodes whose constructor has to run, and why; often none
        made = _construct(plan, work)  # runs them, and notes what to keep of each as a patch
        model = assemble(plan, made)  # gives every node its saved state
        _apply_patches(model, made)  # adds, replaces and removes members
        restored = finish(model, made)  # properties, recordings and the libraries' rules
    model.close()
    issue_warnings(plan, made)
    return restored


# Two of the steps have nothing to do in many a load, which is then spared the import of all their code.


def _construct(plan: Plan, work: Survey) -> Construction:
    if not work.reasons and not plan.overrides:
        return Construction(plan.graph.source)
    from graphser._core.reconcile.construct import construct

    return construct(plan, work)


def _apply_patches(model: Assembly, made: Construction) -> None:
    if made.patches:
        from graphser._core.reconcile.patch import apply_patches

        apply_patches(model, made)


@contextlib.contextmanager
def _errors_explained(graph: Graph) -> Iterator[None]:
    """Turn whatever goes wrong into one of the public errors."""
    try:
        yield
    except Unresolved as error:
        raise RestoreError(str(error)) from error.__cause__
    except GraphserError:
        raise
    except Exception as error:
        notes = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        raise RestoreError(
            f"Rebuilding the model failed with {error!r}{notes}. The file does not fit the installed code: "
            f"it was saved with {graph.versions}."
        ) from error
