"""The data that runs are trained and evaluated on."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import pyro_np as pnp
from pyro_np.data.images import MultiDigitTasks

_COLOR_DATA_SETS = ("cifar10", "svhn", "celeba")
#: The number of images or trajectories in a synthetic source.
_SYNTHETIC_SIZE = 4


class DataUnavailableError(Exception):
    """A data set is not on disk and cannot be downloaded."""


@dataclass(frozen=True)
class Source:
    """A name and options for `pnp.data.load`."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def with_options(self, **options: Any) -> Source:
        return Source(self.name, self.options | options)

    @property
    def image_size(self) -> int:
        """The height and width of a training image, in pixels."""
        return self.options.get("size", 28 if self.name.endswith("mnist") else 32)


def load_tasks(source: Source, root: Path | None) -> pnp.data.TaskSource:
    """Load `source`. The file `root/NAME.npz`, if it exists, replaces the public image set of that name."""
    name = source.name
    if root and (root / f"{name}.npz").exists():
        name = str(root / f"{name}.npz")
    try:
        return pnp.data.load(name, root, **source.options)
    except ValueError as error:
        raise DataUnavailableError(str(error)) from error


def make_synthetic_tasks(source: Source) -> pnp.data.TaskSource:
    """Return tasks with the shapes of `source` that need no files, for the smoke size."""
    family = pnp.data.get_family(source.name)
    if family == "gp":
        return load_tasks(source, None)
    if family == "predator-prey":
        return pnp.data.LotkaVolterraTasks(_SYNTHETIC_SIZE)
    num_channels = 3 if source.name in _COLOR_DATA_SETS else 1
    shape = (_SYNTHETIC_SIZE, source.image_size, source.image_size, num_channels)
    images = torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    source_class = MultiDigitTasks if source.name == "zsmm" else pnp.data.ImageTasks
    return source_class(images, **{name: value for name, value in source.options.items() if name != "size"})
