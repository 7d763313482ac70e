"""The pictures in the README and the manual, most of them drawn from the pretrained models."""

import contextlib
import re
from pathlib import Path

import torch
from matplotlib.figure import Figure

import pyro_np as pnp
from pyro_np.seeding import use_seed

from .examples import resplit_task

DIRECTORY = Path(__file__).parents[1] / "docs" / "pictures"
README = Path(__file__).parents[1] / "README.md"
_MNIST_SIZE = 28


def draw_readme_example() -> None:
    """Run the README's example, which saves its own picture."""
    (example,) = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)
    with contextlib.chdir(DIRECTORY), use_seed(0):
        exec(example, {})


def draw_curves() -> None:
    figure = Figure((7, 3.2), layout="constrained")
    batch = pnp.data.GPTasks("rbf").batch(seed=23)
    pnp.plot.curves(pnp.pretrained("gp-rbf/linear-np"), batch, ax=figure.subplots())
    figure.savefig(DIRECTORY / "curves.png", dpi=100)


def draw_growing_context() -> None:
    net = pnp.pretrained("gp-rbf/linear-np")
    figure = Figure((11, 2.9), layout="constrained")
    batch = pnp.data.GPTasks(context=(12, 12)).batch(1, seed=4)
    for size, ax in zip((0, 3, 12), figure.subplots(1, 3, sharey=True), strict=True):
        task = pnp.Batch(batch.x_context[:, :size], batch.y_context[:, :size], batch.x_target, batch.y_target)
        pnp.plot.curves(net, task, ax=ax, x_range=(-2, 2), legend=size == 12)
        ax.set_title(f"{size} points of context")
    figure.savefig(DIRECTORY / "ideas.png", dpi=90)


def draw_ambiguous_digits() -> None:
    """Complete the five prior samples whose bottom halves leave the most entropy over mixture components."""
    net = pnp.pretrained("mnist/linear-np")
    coordinates = torch.linspace(0, 1, _MNIST_SIZE)
    x = torch.cartesian_prod(coordinates, coordinates)
    bottom_half = slice(len(x) // 2, None)
    candidates = net.predict(x[:0], x[:0, :1], x, num_samples=400).functions().clamp(0, 1)
    with torch.no_grad():
        conditioned = net.condition(x[bottom_half].expand(len(candidates), -1, -1), candidates[:, bottom_half])
        entropies = conditioned.encoded.get_node_distribution().entropy()[:, 0]
    originals = candidates[entropies.topk(5).indices]

    figure = Figure((7.2, 5.2), layout="constrained")
    for seed, (original, row) in enumerate(zip(originals, figure.subplots(5, 7), strict=True)):
        y_context = original[bottom_half]
        samples = net.predict(x[bottom_half], y_context, x, num_samples=6, seed=seed).functions()
        context_image = torch.cat([torch.full_like(y_context, 0.5), y_context])
        for ax, image in zip(row, (context_image, *samples), strict=True):
            ax.imshow(image.view(_MNIST_SIZE, _MNIST_SIZE).numpy(), cmap="gray", vmin=0, vmax=1)
            ax.set_axis_off()
    figure.savefig(DIRECTORY / "digits.png", dpi=80)


def draw_kernel_mixture() -> None:
    net = pnp.pretrained("gp-tutorial-mixture/conv-np")
    figure = Figure((13, 7.5), layout="constrained")
    axes = figure.subplots(3, 3, sharey=True)
    for kernel, row in zip(("rbf", "periodic", "noisy-matern"), axes, strict=True):
        batch = pnp.data.GPTasks(f"tutorial-{kernel}").batch(1)
        for size, ax in zip((3, 15, 50), row, strict=True):
            task = resplit_task(batch, size).without_answers()
            pnp.plot.curves(net, task, ax=ax, samples=3, x_range=(-2, 2), legend=ax is axes[0, 0])
            ax.set_title(f"{kernel}, {size} points")
    figure.savefig(DIRECTORY / "mixture.png", dpi=80)


def draw_completions() -> None:
    context_sizes = torch.tensor([10, 25, 50, 100, 100, 200, 400, 784])
    num_images = len(context_sizes)
    points = pnp.data.load("fashion-mnist").batch(num_images).get_all_points()
    x = points.x[points.mask].view(num_images, -1, 2)
    y = points.y[points.mask].view(num_images, -1, 1)
    context_mask = torch.arange(_MNIST_SIZE**2) < context_sizes[:, None]
    batch = pnp.Batch(x, y, x, y, context_mask, ~context_mask)
    figure = Figure((9, 4.9), layout="constrained")
    pnp.plot.completions(pnp.pretrained("fashion-mnist/np"), batch, figure.subplots(4, num_images))
    figure.savefig(DIRECTORY / "completions.png", dpi=90)


def draw_all() -> None:
    DIRECTORY.mkdir(exist_ok=True)
    draw_readme_example()
    draw_curves()
    draw_growing_context()
    draw_ambiguous_digits()
    draw_kernel_mixture()
    draw_completions()
