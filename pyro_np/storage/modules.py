"""Describing a network or guide as JSON, and rebuilding it from that description."""

import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..configuration import ConfiguredModule
from ..likelihoods import LIKELIHOODS
from ..models import NeuralProcess
from ..seeding import use_seed
from .format import Tensors, convert_to_json

type Description = dict[str, Any]

#: A network without a latent may have been saved with these, as null.
_LATENT_OPTIONS = ("min_latent_scale", "latent_link")
#: Options whose construction takes memory even without storage for the weights, and the limit on them.
_POINT_COUNT_OPTIONS = ("waves", "components", "num_frequencies", "num_nodes")
_MAX_POINT_COUNT = 2**18


def describe_module(module: nn.Module, classes: Mapping[str, type]) -> Description:
    """`name` is the module's key in `classes`, or None if loading cannot rebuild it."""
    config = dict(getattr(module, "config", {}))
    name = next((name for name, module_class in classes.items() if type(module) is module_class), None)
    for option, value in config.items():
        if isinstance(value, ConfiguredModule):
            config[option] = value.describe()
    likelihood = config.get("likelihood")
    if isinstance(likelihood, type):
        config["likelihood"] = next((key for key, value in LIKELIHOODS.items() if value is likelihood), likelihood)
        name = name if isinstance(config["likelihood"], str) else None
    dtype = next((str(parameter.dtype).removeprefix("torch.") for parameter in module.parameters()), "float32")
    return {"name": name, "class": type(module).__name__, "config": config, "dtype": dtype, "complete": True}


def get_state(module: nn.Module) -> Tensors:
    return {_remove_compile_prefix(name): tensor for name, tensor in module.state_dict().items()}


def restore_module(
    description: Description, state: Tensors, classes: Mapping[str, type], args: tuple, into: nn.Module | None
) -> Any:
    """Build what `description` names, or check that `into` matches it, and load `state`."""
    config = description["config"]
    if into is None:
        if description["name"] not in classes:
            raise ValueError(
                f"its {description['class']} has parts that are not pyro_np's; build one and pass it as into="
            )
        module_class = classes[description["name"]]
        _check_size(module_class, args, config, state)
        with use_seed(0):
            module = _build_module(module_class, args, config).to(getattr(torch, description["dtype"]))
    else:
        module = into
        deferred = module.get_deferred_options() if isinstance(module, NeuralProcess) else {}
        _check_options(description, module, classes, deferred)
        if isinstance(module, NeuralProcess):
            module.set_deferred_options(config)
    state = {_remove_compile_prefix(name): tensor for name, tensor in state.items()}
    _check_shapes(get_state(module), state)
    module.load_state_dict({name: state[_remove_compile_prefix(name)] for name in module.state_dict()})
    return module


def _remove_compile_prefix(name: str) -> str:
    """Without the wrapper that `torch.compile` puts around a submodule."""
    return name.replace("_orig_mod.", "")


def _build_module(module_class: type, args: tuple, config: Mapping[str, Any]) -> Any:
    options = {name: value for name, value in config.items() if value is not None or name not in _LATENT_OPTIONS}
    return module_class(*args, **options)


def _check_shapes(expected: Tensors, saved: Tensors) -> None:
    for name in sorted(expected.keys() | saved.keys()):
        expected_shape, saved_shape = (
            tuple(state[name].shape) if name in state else None for state in (expected, saved)
        )
        if expected_shape != saved_shape:
            raise ValueError(f"the saved {name} has shape {saved_shape}; expected {expected_shape}")


def _check_size(module_class: type, args: tuple, config: Mapping[str, Any], state: Tensors) -> None:
    """Refuse options that would build more than was saved, by first building them without storage."""
    options = list(_iterate_options(config))
    for name, value in options:
        is_layer_count = name.endswith(("layers", "flows"))
        layer_count = len(value) if name.endswith("dilations") else value if is_layer_count else 0
        if layer_count > len(state) or (name in _POINT_COUNT_OPTIONS and (value or 0) > _MAX_POINT_COUNT):
            raise ValueError(f"its {name} is more than its weights can hold; expected the options that they had")
    # A size that no saved tensor has is suspect. Others are not built twice, since that imports torch's compiler.
    largest_size = max((size for tensor in state.values() for size in tensor.shape), default=0)
    sizes = [value for name, value in options if isinstance(value, int) and name not in ("nodes", "num_nodes")]
    if args or max(sizes, default=0) <= largest_size:
        return
    with use_seed(0), torch.device("meta"):
        expected = _build_module(module_class, args, config).state_dict()
    if sum(tensor.numel() for tensor in expected.values()) > sum(tensor.numel() for tensor in state.values()):
        _check_shapes(expected, state)


def _iterate_options(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Of a module and of its parts."""
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from _iterate_options(value)
        else:
            yield name, value


def _check_options(
    saved: Description, into: nn.Module, classes: Mapping[str, type], deferred: Mapping[str, Any]
) -> None:
    actual = json.loads(json.dumps(describe_module(into, classes), default=convert_to_json))
    if actual["class"] != saved["class"]:
        raise ValueError(
            f"`into` is a {actual['class']}; expected the saved {saved['class']}. To move weights between classes, "
            "load that and use load_state_dict"
        )
    is_built_in = type(into) in classes.values()
    parameters = inspect.signature(type(into)).parameters
    for name, value in actual["config"].items():
        saved_value = saved["config"].get(name)
        # A record that is not complete lacks a subclass's positional arguments, or has a parent's default for them.
        is_positional = name in parameters and parameters[name].kind != inspect.Parameter.KEYWORD_ONLY
        is_unreliable = is_positional and not (is_built_in or saved.get("complete"))
        is_unused = name in _LATENT_OPTIONS and saved_value is None
        # One of our options that is newer than the saved network is off in it.
        is_comparable = (is_built_in or name in saved["config"]) and not (
            is_unreliable or is_unused or name in deferred
        )
        if is_comparable and value != saved_value:
            raise ValueError(f"`into` has {name}={value!r}; expected the saved {saved_value!r}")
