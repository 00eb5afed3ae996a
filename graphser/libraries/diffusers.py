"""diffusers: a model comes back by its constructor, whose arguments `@register_to_config` has noted."""

import inspect

from diffusers import ModelMixin

from graphser.rules import Call, infers


@infers(ModelMixin, subclasses=True)
def call_from_config(model: ModelMixin) -> Call | None:
    config = vars(model).get("_internal_dict")
    is_decorated = hasattr(type(model).__init__, "__wrapped__")  # otherwise the config is a base class's
    if config is None or not is_decorated:
        return None
    parameters = inspect.signature(type(model)).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if any(each.name not in config and each.default is each.empty for each in named):
        return None
    arguments = {each.name: config[each.name] for each in named if each.name in config}
    # The decorator puts private keywords, such as `_name_or_path`, into the config and nowhere else.
    notes = {
        key: value for key, value in config.items() if key.startswith("_") and key != "_use_default_values"
    }
    return Call((), arguments | notes)
