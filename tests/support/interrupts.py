"""Interrupts a function at one line after another, and tells what state that leaves behind."""

import gc
import math
import random
import sys
import warnings

import torch
import torch._dynamo
from torch import nn

from graphser._core import undo
from graphser._core.capture import watching
from graphser._core.values import reducing


def process_state():
    """Return all that graphser or torch may switch for a while, by name."""
    state = {
        "collector": gc.isenabled(),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "function modes": (
            torch.overrides._get_current_function_mode_stack(),
            torch._C._get_torch_function_state(),
        ),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "in dispatch mode": torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        "compilers": (torch._dynamo.eval_frame._stance, torch._C._get_graph_executor_optimize()),
        "fx": torch.fx._symbolic_trace._is_fx_tracing_flag,
        "random": (torch.get_rng_state().numpy().tobytes(), random.getstate()),
        "warnings": list(warnings.filters),
        "locks": [lock._is_owned() for lock in undo._locks],
        "recording": (watching.this_thread.listeners, watching.this_thread.depth, len(watching._watchers)),
        "pickling": reducing._thread.asked,
        "tracer": sys.gettrace(),
    }
    for owner in (nn.Module, nn.Linear, torch.Tensor, math):
        state[owner] = {name: id(value) for name, value in vars(owner).items() if name != "__slotnames__"}
    state["torch"] = torch.zeros, torch.randn, torch.is_tensor
    return state


def model_state(model):
    """Return which objects a model's modules hold, and the values of its tensors."""

    def contents(value):
        return [(key, id(item)) for key, item in value.items()] if isinstance(value, dict) else id(value)

    members = [{key: contents(value) for key, value in vars(each).items()} for each in model.modules()]
    return members, [tensor.tolist() for tensor in model.state_dict().values()]


def run_interrupted(function, files, moment=None):
    """Call a function, with a KeyboardInterrupt before the n-th line that runs in these files.

    Returns the lines that were reached, and the interrupt, whose traceback an interpreter would keep too.
    """
    lines = []

    def on_line(frame, event, argument):
        if event == "line":
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(lines) - 1 == moment:
                raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_code.co_filename.endswith(files) else None

    tracer = sys.gettrace()
    unraisable_hook, sys.unraisablehook = sys.unraisablehook, lambda report: None  # one within a finalizer
    sys.settrace(on_call)
    try:
        function()
    except KeyboardInterrupt as interrupt:
        return lines, interrupt
    finally:
        sys.settrace(tracer)
        sys.unraisablehook = unraisable_hook
    return lines, None


def assert_no_interrupt_leaves_a_mark(function, files, *models, every=False):
    """Interrupt at the first and the last time that each line runs, or else every time."""
    function()  # for its imports and caches
    lines, _ = run_interrupted(function, files)
    first = {line: moment for moment, line in reversed(list(enumerate(lines)))}
    last = {line: moment for moment, line in enumerate(lines)}
    moments = range(len(lines)) if every else sorted({*first.values(), *last.values()})

    def state():
        return process_state() | {"models": [model_state(model) for model in models]}

    before = state()
    interrupted = 0
    for moment in moments:
        reached, interrupt = run_interrupted(function, files, moment)
        interrupted += interrupt is not None
        held = state()
        del interrupt
        for after in (held, state()):
            assert [key for key in before if after[key] != before[key]] == [], reached[-1]
    assert interrupted > 0.9 * len(moments)
    return len(moments)
