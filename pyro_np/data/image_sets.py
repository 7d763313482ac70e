"""Public image data sets through torchvision, and images from `.npz` files."""

import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
lazy from torchvision import datasets, transforms

from ..batch import Array
from ..checks import get_choice
from .images import ImageTasks, MultiDigitTasks, compute_pixel_spacing

# CelebA's aligned images are 178 pixels wide. They are cropped to a square, and resized to the paper's 32 x 32.
_CELEBA_CROP_SIDE = 178
_CELEBA_SIDE = 32
_IDX_FILES = "the gunzipped {train,t10k}-images-idx3-ubyte and {train,t10k}-labels-idx1-ubyte in "
#: torchvision's class, and the files that it expects under the root.
IMAGE_SETS = frozendict(
    {
        "mnist": ("MNIST", _IDX_FILES + "MNIST/raw/"),
        "fashion-mnist": ("FashionMNIST", _IDX_FILES + "FashionMNIST/raw/"),
        "zsmm": ("MNIST", _IDX_FILES + "MNIST/raw/"),
        "cifar10": ("CIFAR10", "the directory cifar-10-batches-py/ from cifar-10-python.tar.gz"),
        "svhn": ("SVHN", "train_32x32.mat and test_32x32.mat"),
        "celeba": ("CelebA", "img_align_celeba/ and its annotation .txt files in celeba/"),
    }
)


def get_data_root(root: str | Path | None) -> Path:
    """Where downloads are kept: `root`, else `$PYRO_NP_DATA`, else `~/.cache/pyro_np`."""
    return Path(root or os.environ.get("PYRO_NP_DATA") or "~/.cache/pyro_np").expanduser()


def load_image_tasks(
    name: str, root: str | Path | None = None, *, size: int | None = None, download: bool = True, **options: Any
) -> ImageTasks:
    """Tasks from one of `IMAGE_SETS`, or from an `.npz` file with `images`, or `train` and `test`.

    `size` resizes the images. Other options are those of `ImageTasks`.
    """
    splits: Sequence[Array]
    if name.lower().endswith(".npz"):
        splits = _read_npz(Path(name))
    else:
        splits = [_read_torchvision_split(name, get_data_root(root), split, download) for split in ("train", "test")]
    if name == "zsmm":
        return MultiDigitTasks(*splits, name=name, **options)
    tasks = ImageTasks(*splits, name=name, **options)
    if size is not None:
        tasks.images = {split: _resize_images(images, size) for split, images in tasks.images.items()}
        tasks.spacing = compute_pixel_spacing(size)
    return tasks


def _read_npz(path: Path) -> list[np.ndarray]:
    """The training images, followed by the test images if the file has any. A single array may have any key."""
    try:
        with path.open("rb") as stream, np.load(stream) as archive:
            if len(archive) == 1:
                keys = list(archive)
            elif "train" in archive:
                keys = [key for key in ("train", "test") if key in archive]
            elif "images" in archive:
                keys = ["images"]
            else:
                raise ValueError(f"it holds {list(archive)}; expected 'images', or 'train' and 'test'")
            return [archive[key] for key in keys]
    except (OSError, EOFError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read images from {path}: {error}") from error


def _read_torchvision_split(name: str, root: Path, split: str, download: bool) -> Array:
    """The images of one split of `IMAGE_SETS[name]`, with channels last."""
    class_name, expected_files = get_choice("image set", name, IMAGE_SETS)
    options: dict[str, Any] = {"split": split} if class_name in ("SVHN", "CelebA") else {"train": split == "train"}
    if class_name == "CelebA":
        steps = [transforms.CenterCrop(_CELEBA_CROP_SIDE), transforms.Resize(_CELEBA_SIDE), np.array]
        options["transform"] = transforms.Compose(steps)
    try:
        dataset = getattr(datasets, class_name)(str(root), download=download, **options)
    except Exception as error:  # gdown's errors, among others, derive from nothing narrower.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ValueError(f"cannot get {name} ({reason}); expected, under {root}, {expected_files}") from error
    if class_name == "CelebA":
        return np.stack([dataset[index][0] for index in range(len(dataset))])
    if class_name == "SVHN":
        return dataset.data.transpose(0, 2, 3, 1)
    return dataset.data


def _resize_images(images: Tensor, size: int) -> Tensor:
    """Resize `[images, height, width, channels]` to `size` x `size`, by antialiased bilinear interpolation."""
    resized = F.interpolate(images.permute(0, 3, 1, 2), (size, size), mode="bilinear", antialias=True)
    return resized.permute(0, 2, 3, 1).to(torch.uint8).contiguous()
