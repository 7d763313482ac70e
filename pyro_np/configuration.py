"""Modules that record their constructor's arguments, so that they can be described as JSON and rebuilt."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .checks import check_choice

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class ConfiguredModule(nn.Module):
    """A module whose `config` holds its constructor's arguments, defaults included."""

    #: `type(module)(**module.config)` rebuilds the module.
    config: dict[str, Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _record_arguments(cls.__init__)  # type: ignore[method-assign]

    def describe(self) -> dict[str, Any]:
        """The class and options, from which `build_module` rebuilds it. Only pyro_np's own classes are `built_in`."""
        module_class = type(self)
        built_in = module_class.__module__.startswith("pyro_np.")
        return {"class": module_class.__name__, "built_in": built_in, "config": dict(self.config)}

    def _finish_construction(self) -> None:
        """Called once, after the outermost constructor has returned."""


def build_module[T: ConfiguredModule](description: Mapping[str, Any], classes: Mapping[str, type[T]]) -> T:
    """The module that `description` names among `classes`. No other code is imported."""
    name = description["class"]
    if not description["built_in"] or name not in classes:
        raise ValueError(f"its {name} is not one of pyro_np's {list(classes)}; build the network and pass it as into=")
    return classes[name](**description["config"])


def _record_arguments(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)
    parameters = list(signature.parameters.values())[1:]
    names = [parameter.name for parameter in parameters if parameter.kind not in _VARIADIC]
    keywords_name = next((parameter.name for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD), None)
    forwards_options = keywords_name is not None

    @functools.wraps(init)
    def construct(self: ConfiguredModule, *args: Any, **kwargs: Any) -> None:
        if not forwards_options:
            for option in kwargs:
                check_choice(f"{type(self).__name__} option", option, names)
        bound = signature.bind(self, *args, **kwargs)
        passed_names = set(bound.arguments)
        bound.apply_defaults()
        values = {name: bound.arguments[name] for name in names}
        attributes = vars(self)
        if "config" in attributes:
            # This is a parent's constructor. Its defaults count only where the subclass's **options could change them.
            if attributes.get("_forwards_options"):
                defaults = {name: value for name, value in values.items() if name not in passed_names}
                self.config = defaults | self.config
            attributes["_forwards_options"] &= forwards_options
            init(self, *args, **kwargs)
            return
        attributes["config"] = values | bound.arguments.get(keywords_name or "", {})
        attributes["_forwards_options"] = forwards_options
        init(self, *args, **kwargs)
        del attributes["_forwards_options"]
        self._finish_construction()

    return construct
