"""`save`, `load` and `load_guide`."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..files import lock_directory
from ..guides import GUIDES
from ..models import MODELS, NeuralProcess, ProgramNP
from ..models.construction import unwrap_compiled
from ..models.overrides import find_param_sites
from ..ranges import Ranges
from ..tables.schema import TableSchema
from .format import FORMAT, Manifest, Tensors, contains_model, read, report_load_errors, write
from .modules import describe_module, get_state, restore_module

_SCHEMAS = frozendict(TableSchema=TableSchema)


def save(path: str | Path, net: NeuralProcess, guide: nn.Module | None = None) -> None:
    """Write `net`, and `guide` if given, into the directory `path`, replacing any model of ours that is saved there.

    A network that was loaded keeps the guide that it was saved with, unless you give another.

    >>> pnp.save("my-model", pnp.NP(1, 1, latent_dim=8))
    >>> pnp.load("my-model").latent_dim
    8
    """
    directory = Path(path)
    manifest, tensors = serialize(net, guide)
    with lock_directory(directory):
        if contains_model(directory):
            with suppress(ValueError):  # A damaged model has no run to keep.
                old_manifest, old_tensors = read(directory)
                if "run" in old_manifest and _contains_tensors(old_tensors, tensors):
                    manifest = old_manifest | manifest
                    tensors = old_tensors
        write(directory, manifest, tensors)


def load(path: str | Path, into: NeuralProcess | None = None) -> NeuralProcess:
    """The network saved in `path`, on the CPU and in its saved dtype.

    A network with a class, basis, quadrature, likelihood or program of your own is not rebuilt: construct it and pass
    it as `into`.
    """
    manifest, tensors = read(Path(path))
    with report_load_errors(path):
        net = restore_module(manifest["network"], _select(tensors, "network"), MODELS, (), unwrap_compiled(into))
        net.provenance = dict(manifest["provenance"])
        net.ranges = Ranges(**manifest["ranges"]) if manifest.get("ranges") else None
        schema = manifest.get("schema")
        net.schema = _SCHEMAS[schema["class"]].from_json(schema["fields"]) if schema else None
        if manifest.get("untrained"):
            net.mark_untrained()
        if manifest.get("guide"):
            net.saved_guide = manifest["guide"], _select(tensors, "guide")
        _restore_param_sites(_select(tensors, "params"), net)
    return net


def load_guide(path: str | Path, net: NeuralProcess, into: nn.Module | None = None) -> Any:
    """The guide saved in `path`, attached to `net`. A class of your own loads through `into`."""
    manifest, tensors = read(Path(path))
    if not manifest.get("guide"):
        raise ValueError(f"{path} holds no guide; expected a model saved with one")
    with report_load_errors(path):
        guide = restore_module(manifest["guide"], _select(tensors, "guide"), GUIDES, (net,), into)
    return guide.to(net.device, net.dtype) if into is None else guide


def serialize(net: NeuralProcess, guide: nn.Module | None) -> tuple[Manifest, Tensors]:
    net = unwrap_compiled(net)
    guide = unwrap_compiled(guide)
    if not isinstance(net, NeuralProcess):
        raise ValueError(f"received a {type(net).__name__} to save; expected a NeuralProcess")
    if guide is not None and not isinstance(guide, nn.Module):
        raise ValueError(f"the guide is a {type(guide).__name__}; only an nn.Module can be saved")
    manifest = {
        "format": FORMAT,
        "network": describe_module(net, MODELS),
        "schema": net.schema and {"class": type(net.schema).__name__, "fields": net.schema.to_json()},
        "ranges": net.ranges and asdict(net.ranges),
        "untrained": not net.trained,
        "provenance": net.provenance,
    }
    tensors = _add_prefix(get_state(net), "network") | _add_prefix(_find_params(net), "params")
    saved_guide = net.saved_guide if guide is None else (describe_module(guide, GUIDES), get_state(guide))
    if saved_guide is not None:
        manifest["guide"], guide_state = saved_guide
        tensors |= _add_prefix(guide_state, "guide")
    return manifest, tensors


def _find_params(net: NeuralProcess) -> Tensors:
    return net.program.find_params() if isinstance(net, ProgramNP) else find_param_sites(net)


def _add_prefix(tensors: Tensors, prefix: str) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def _select(tensors: Tensors, prefix: str) -> Tensors:
    return {
        name.removeprefix(f"{prefix}/"): tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")
    }


def _contains_tensors(superset: Tensors, subset: Tensors) -> bool:
    return all(name in superset and torch.equal(superset[name], tensor.cpu()) for name, tensor in subset.items())


@torch.no_grad()
def _restore_param_sites(saved: Tensors, net: NeuralProcess) -> None:
    sites = _find_params(net) if saved else {}
    for name, value in saved.items():
        if name not in sites or sites[name].shape != value.shape:
            raise ValueError(
                f"it has a pyro.param {name!r} of shape {tuple(value.shape)}; expected one in `into`'s model"
            )
        sites[name].copy_(value)
