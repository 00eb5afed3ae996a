"""What torch's context managers switch for one thread, noted so that it can be put back."""

import operator

import torch
from torch import overrides
from torch.utils import _python_dispatch

_DISPATCH_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]
_flags_of = operator.attrgetter(*_DISPATCH_FLAGS)


class TorchSwitches:
    """This thread's grad mode, and the modes through which its torch calls pass, as they are now."""

    def __init__(self) -> None:
        self._grad_enabled = torch.is_grad_enabled()
        self._function_state = torch._C._get_torch_function_state()  # type: ignore[attr-defined]
        self._function_modes = overrides._get_current_function_mode_stack()
        self._dispatch_depth = torch._C._len_torch_dispatch_stack()
        self._dispatch_flags = _flags_of(_python_dispatch)

    def restore(self) -> None:
        """Put them back. Unlike a mode's `__exit__`, this works from any state, and can be repeated."""
        torch._C._set_torch_function_state(self._function_state)  # type: ignore[attr-defined]
        if overrides._get_current_function_mode_stack() != self._function_modes:
            while torch._C._len_torch_function_stack():
                overrides._pop_mode()
            for mode in self._function_modes:
                overrides._push_mode(mode)
        # The list keeps the modes alive: torch 2.9 and 2.10 crash if a pop drops the last reference to one.
        for _ in _python_dispatch._get_current_dispatch_mode_stack()[self._dispatch_depth :]:
            _python_dispatch._pop_mode()
        if _flags_of(_python_dispatch) != self._dispatch_flags:
            vars(_python_dispatch).update(zip(_DISPATCH_FLAGS, self._dispatch_flags))
            with _python_dispatch.TorchDispatchMode():  # its end passes the flags on to torch.compile
                pass
        torch.set_grad_enabled(self._grad_enabled)
