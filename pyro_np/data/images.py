"""Image completion: regression from a pixel's coordinates to its channels."""

from typing import Any

import torch
from torch import Tensor

from ..batch import Array, Batch, as_tensor
from ..checks import check_choice
from ..seeding import use_cpu
from ..source import TaskSource, sample_sizes, split_points

SIDES = ("top", "bottom", "left", "right")
CONTEXTS = ("random", "half", *SIDES)

# One in this many training images is held out for validation, and for testing if no test images are given.
_VALIDATION_DIVISOR = 20
_TEST_DIVISOR = 10
#: Bounds the cost of a network's initialization from whole images.
_MAX_TRAINING_IMAGES = 2**16
#: Appendix G draws up to all 784 pixels of MNIST as context, but at most 1,023 of a larger image's 1,024.
_MAX_FULL_CONTEXT_PIXELS = 784
_MAX_INTENSITY = 255
#: RGBA. A larger last axis means that the array is probably channels-first.
_MAX_CHANNELS = 4
# Zero-shot multi-MNIST: the side of the canvas, in pixels, and the digits on it.
_TRAINING_CANVAS_SIDE = 32
_TRAINING_DIGITS = 1
_TEST_CANVAS_SIDE = 56
_TEST_DIGITS = 2


class ImageTasks(TaskSource):
    """Every pixel of an image is a point: x is (row, column) in [0, 1], and y its channels in [0, 1].

    `train` and `test` are uint8 `[images, height, width]` or `[images, height, width, channels]`. The last
    twentieth of `train` is the validation split. Without `test`, the tenth before that is the test split.
    `load_image_tasks` loads the public data sets.

    `context` is "random" (from `min_context` pixels up to the fraction `max_context` of them), a side ("top",
    "bottom", "left", "right"), "half" (any side), or a boolean `[height, width]` mask of the context pixels.

    >>> pnp.data.ImageTasks(torch.zeros(9, 4, 4, dtype=torch.uint8), context="top").batch(2).y_context.shape
    torch.Size([2, 8, 1])
    """

    family = "image"
    standardized = True
    test_batch_size = 16

    @use_cpu()
    def __init__(
        self,
        train: Array,
        test: Array | None = None,
        *,
        context: str | Array = "random",
        min_context: int = 1,
        max_context: float = 1.0,
        name: str = "images",
    ) -> None:
        self.images = _split_images(train, test)
        if not 0 < max_context <= 1:
            raise ValueError(f"max_context is {max_context}; expected a fraction above 0 and at most 1")
        #: The distance between neighbouring pixels, the same in every split.
        self.spacing = compute_pixel_spacing(max(self.images["train"].shape[1:3]))
        self.context = (
            check_choice("context", context, CONTEXTS) if isinstance(context, str) else as_tensor("context", context)
        )
        self.min_context = min_context
        self.max_context = max_context
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    @use_cpu()
    def get_network_options(self, model: str) -> dict[str, Any]:
        return {"spacing": self.spacing, "on_grid": True} if model.startswith("conv") else {}

    def get_training_images(self) -> Tensor:
        """Whole training images, at most 65,536, for a network that is initialized from them."""
        return self.images["train"][:_MAX_TRAINING_IMAGES]

    def sample_images(self, count: int, generator: torch.Generator, split: str) -> Tensor:
        """Draw `count` images of `split` with replacement: uint8 `[count, height, width, channels]`."""
        images = self.images[split]
        return images[torch.randint(len(images), (count,), generator=generator)]

    def sample(self, num_tasks: int, generator: torch.Generator, split: str = "train") -> Batch:
        images = self.sample_images(num_tasks, generator, split)
        height, width = images.shape[1:3]
        num_pixels = height * width
        # Sorting by these keys shuffles each image's pixels. The first `context_sizes` of them are the context.
        sort_keys = torch.rand(num_tasks, num_pixels, generator=generator)
        if isinstance(self.context, str) and self.context == "random":
            context_sizes = self._sample_context_sizes(num_tasks, num_pixels, generator, split)
        else:
            context_mask = self._sample_context_mask(num_tasks, height, width, generator).flatten(1)
            sort_keys = sort_keys - context_mask.float()
            context_sizes = context_mask.sum(1)
        pixel_index = sort_keys.argsort(1)
        x = torch.stack([pixel_index // width, pixel_index % width], dim=-1) * self.spacing
        y = images.flatten(1, 2).take_along_dim(pixel_index[..., None], dim=1) / _MAX_INTENSITY
        return split_points(x, y, context_sizes, num_pixels - context_sizes)

    def _sample_context_sizes(self, num_tasks: int, num_pixels: int, generator: torch.Generator, split: str) -> Tensor:
        max_size = num_pixels if num_pixels <= _MAX_FULL_CONTEXT_PIXELS else num_pixels - 1
        max_size = min(int(self.max_context * num_pixels), max_size)
        min_size = min(self.min_context, max_size)
        return sample_sizes(min_size, max_size, num_tasks, generator, split)

    def _sample_context_mask(self, num_tasks: int, height: int, width: int, generator: torch.Generator) -> Tensor:
        """The context pixels for a side, "half" or a user's mask: boolean `[tasks, height, width]`."""
        if isinstance(self.context, Tensor):
            if self.context.shape != (height, width) or self.context.dtype != torch.bool:
                actual = f"{self.context.dtype} {tuple(self.context.shape)}"
                raise ValueError(f"the context mask is {actual}; expected booleans {(height, width)}")
            return self.context.expand(num_tasks, -1, -1)
        top = (torch.arange(height) < height // 2)[:, None].expand(height, width)
        left = (torch.arange(width) < width // 2).expand(height, width)
        side_masks = torch.stack([top, ~top, left, ~left])  # In the order of `SIDES`.
        if self.context == "half":
            return side_masks[torch.randint(len(SIDES), (num_tasks,), generator=generator)]
        return side_masks[SIDES.index(self.context)].expand(num_tasks, -1, -1)


class MultiDigitTasks(ImageTasks):
    """Zero-shot multi-MNIST: one shifted digit at 32 x 32 to train on, and two at 56 x 56 to test on."""

    @use_cpu()
    def __init__(self, train: Array, test: Array | None = None, **options: Any) -> None:
        super().__init__(train, test, **options)
        self.spacing = compute_pixel_spacing(_TRAINING_CANVAS_SIDE)

    @use_cpu()
    def get_training_images(self) -> Tensor:
        count = len(super().get_training_images())
        return self.sample_images(count, torch.Generator().manual_seed(0), "train")

    def sample_images(self, count: int, generator: torch.Generator, split: str) -> Tensor:
        """Paste digits at uniformly random offsets on black canvases. Where two overlap, the brighter pixel is kept."""
        side = _TEST_CANVAS_SIDE if split == "test" else _TRAINING_CANVAS_SIDE
        num_digits = _TEST_DIGITS if split == "test" else _TRAINING_DIGITS
        canvases = torch.zeros(count, side, side, 1, dtype=torch.uint8)
        for _ in range(num_digits):
            digits = super().sample_images(count, generator, split)
            height, width = digits.shape[1:3]
            for canvas, digit in zip(canvases, digits, strict=True):
                top = int(torch.randint(side - height + 1, (), generator=generator))
                left = int(torch.randint(side - width + 1, (), generator=generator))
                patch = canvas[top : top + height, left : left + width]
                patch.copy_(patch.maximum(digit))
        return canvases


def compute_pixel_spacing(side: int) -> float:
    """The distance between neighbours when `side` pixels span [0, 1]."""
    return 1 / max(1, side - 1)


def _split_images(train: Array, test: Array | None) -> dict[str, Tensor]:
    """The images of each split. Validation, and test if `test` is None, are taken from the end of `train`."""
    images = _as_images("train", train)
    min_count = 3 if test is None else 2  # One image for each split that `train` supplies.
    if len(images) < min_count:
        raise ValueError(f"received {len(images)} training image(s); expected {min_count} or more, to split")
    validation_start = len(images) - max(1, len(images) // _VALIDATION_DIVISOR)
    if test is None:
        train_stop = validation_start - max(1, len(images) // _TEST_DIVISOR)
        test_images = images[train_stop:validation_start]
    else:
        train_stop = validation_start
        test_images = _as_images("test", test)
    if test_images.shape[3] != images.shape[3]:
        raise ValueError(f"test images have {test_images.shape[3]} channel(s); expected {images.shape[3]}")
    return {"train": images[:train_stop], "validation": images[validation_start:], "test": test_images}


def _as_images(name: str, array: Array) -> Tensor:
    """Validate `array`, and convert it to uint8 `[images, height, width, channels]`."""
    values = as_tensor(name, array)
    images = values[..., None] if values.dim() == 3 else values
    if images.dtype != torch.uint8 or images.dim() != 4 or images.shape[3] > _MAX_CHANNELS or images.numel() == 0:
        raise ValueError(
            f"{name} images are {values.dtype} {tuple(values.shape)}; expected uint8 [images, height, width] "
            f"or [images, height, width, channels] with at most {_MAX_CHANNELS} channels"
        )
    return images
