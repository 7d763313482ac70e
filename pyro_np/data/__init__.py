"""Task sources, and their names on the command line."""

import inspect
from pathlib import Path
from typing import Any

from ..checks import check_choice
from ..models import NeuralProcess
from ..programs.tasks import ProgramTasks
from ..source import TaskSource
from ..tables import TableTasks
from ..tables.schema import TableSchema
from .gaussian_process import KERNELS
from .gp import GPTasks
from .image_sets import IMAGE_SETS, load_image_tasks
from .images import ImageTasks
from .predator_prey import HareLynxTasks, LotkaVolterraTasks

#: The family of each named source.
FAMILIES = frozendict(
    {
        **{f"gp-{kernel}": "gp" for kernel in KERNELS},
        **dict.fromkeys(IMAGE_SETS, "image"),
        **dict.fromkeys(("lotka-volterra", "hare-lynx"), "predator-prey"),
    }
)
_OPTIONS = frozendict(
    {
        "gp": list(inspect.signature(GPTasks).parameters)[1:],
        "image": ["context", "min_context", "max_context", "size", "download"],
        "predator-prey": [],
        "table": list(inspect.signature(TableTasks).parameters)[1:],
    }
)


def get_family(name: str) -> str:
    """The family of a source's name, or of a file: `.npz` holds images, and any other a table."""
    suffix = Path(name).suffix.lower()
    if suffix or (name not in FAMILIES and Path(name).is_file()):
        return "image" if suffix == ".npz" else "table"
    return FAMILIES[check_choice("data source", name, FAMILIES)]


def load(name: str, root: str | Path | None = None, **options: Any) -> TaskSource:
    """The source that the command line calls `name`: a key of `FAMILIES`, or the path of a file."""
    family = get_family(name)
    for option in options:
        if option not in _OPTIONS[family]:
            raise ValueError(f"{name} has no option {option!r}; expected one of {_OPTIONS[family]}")
    if family == "table":
        if missing := [role for role in ("task", "x", "y") if role not in options]:
            raise ValueError(f"{name} is read as a table; expected the names of its columns for {missing}")
        return TableTasks(name, **options)
    tasks: TaskSource
    if family == "gp":
        tasks = GPTasks(name.removeprefix("gp-"), **options)
    elif family == "image":
        tasks = load_image_tasks(name, root, **options)
    else:
        tasks = HareLynxTasks(root) if name == "hare-lynx" else LotkaVolterraTasks()
    tasks.options = tasks.options or options
    tasks.path = None if root is None else Path(root).expanduser().resolve()
    return tasks


def load_evaluation_source(
    net: NeuralProcess, name: str | None = None, root: str | Path | None = None, **options: Any
) -> TaskSource:
    """The source `name`, or else the one that `net` was trained on, as its `provenance` logs it.

    Of a table, only series that the network has not seen are test tasks.
    """
    training_path = net.provenance.get("path")
    if isinstance(net.schema, TableSchema) and (name is None or get_family(name) == "table"):
        for option in options:
            check_choice("table option", option, ("decimal", "day_first"))
        if name is not None:
            return TableTasks.unseen_by(net.schema, name, **options)
        if training_path is None:
            raise ValueError("the network was trained on a DataFrame; expected a table to score it on")
        return TableTasks.unseen_by(net.schema, training_path, **{**net.schema.read_options, **options})
    if name is not None:
        return load(name, root, **options)
    training_options = net.provenance.get("source", {}).get("options")
    if net.provenance.get("data") not in FAMILIES and training_options is None:
        raise ValueError("the network does not name a source that can be loaded; expected data to score it on")
    return load(net.provenance["data"], root or training_path, **(training_options or {}) | options)


__all__ = [
    "FAMILIES",
    "GPTasks",
    "HareLynxTasks",
    "ImageTasks",
    "LotkaVolterraTasks",
    "ProgramTasks",
    "TableTasks",
    "TaskSource",
    "get_family",
    "load",
    "load_evaluation_source",
    "load_image_tasks",
]
