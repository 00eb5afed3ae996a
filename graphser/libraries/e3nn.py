"""e3nn: its generated layers are stored as the GraphModules that they are, and not as pickles of them."""

from typing import Any

from e3nn.util.codegen import CodeGenMixin
from torch import jit

from graphser.rules import Rule, Unstorable, add_rule, replace_pickling

_GENERATED = "__codegen__"  # lists the names of those layers. A file may not set a dunder attribute
_STORED_AS = "_graphser_generated"


class GeneratedLayers(Rule):
    def before_save(self, obj: Any, state: dict[str, Any]) -> None:
        if any(isinstance(child, jit.ScriptModule) for child in obj.children()):
            raise Unstorable(
                "its generated layers are TorchScript, which is code. Build the model after "
                'e3nn.set_optimization_defaults(jit_mode="eager")'
            )
        if _GENERATED in state:
            state[_STORED_AS] = state.pop(_GENERATED)

    def after_load(self, obj: Any) -> None:
        if _STORED_AS in vars(obj):
            vars(obj)[_GENERATED] = vars(obj).pop(_STORED_AS)


replace_pickling(CodeGenMixin)
add_rule(CodeGenMixin, GeneratedLayers())
