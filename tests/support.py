"""Helpers that test modules share: small networks, random batches, synthetic data and Monte Carlo assertions."""

import functools
import struct
from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import torch
from pyro.infer import Trace_ELBO, TraceMeanField_ELBO

import pyro_np as pnp
from pyro_np.models import MODELS

#: Constructor options that make each architecture small enough for a unit test.
SMALL_CONFIGS = {
    "cnp": dict(width=16, contrast=2.0),
    "np": dict(width=16, latent_dim=6),
    "attn-cnp": dict(width=16, heads=2, context_layers=1),
    "attn-np": dict(width=16, attention_width=8, heads=2, context_layers=1, latent_dim=6, contrast=2.0),
    "conv-cnp": dict(width=8, dilations=(1, 2), spacing=0.25),
    "conv-np": dict(width=8, dilations=(1, 2), spacing=0.25, latent_dim=6, decoder_width=8, global_latent=True),
    "tnp": dict(width=16, heads=2, layers=2),
    "linear-np": dict(width=8, waves=8, rank=2, nodes=8),
}
#: The architectures whose latent variable is sampled, not integrated out.
LATENT_MODELS = ["np", "attn-np", "conv-np"]
#: A factory for each training objective.
OBJECTIVES = {
    "elbo": lambda: Trace_ELBO(2, max_plate_nesting=2, vectorize_particles=True),
    "mean-field": lambda: TraceMeanField_ELBO(max_plate_nesting=2),
    "ml": lambda: pnp.MLNP(4),
    "ml-all": lambda: pnp.MLNP(4, grad_particles=None),
    "si": lambda: pnp.SINP(4),
    "si-em": lambda: pnp.SINP(4, gradient="em", alpha=0.5),
}
#: 30 random RGB images, `[images, height, width, channels]`.
PIXELS = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), dtype=np.uint8)
#: The magic numbers that start MNIST's IDX files.
IDX_IMAGES_MAGIC = 2051
IDX_LABELS_MAGIC = 2049


def make_network(name="np", x_dim=1, y_dim=1, **options):
    """Build the architecture `name` from `SMALL_CONFIGS`, overridden by `options`."""
    config = dict(SMALL_CONFIGS[name])
    if options.get("components"):
        config["nodes"] = None
    return MODELS[name](x_dim, y_dim, **config | options)


def make_random_batch(x_dim=1, y_dim=1, num_tasks=3, num_context=5, num_targets=7, ragged=True):
    """Draw a standard normal float64 batch. With `ragged`, task i masks its last i context and target points."""
    shapes = [(num_context, x_dim), (num_context, y_dim), (num_targets, x_dim), (num_targets, y_dim)]
    values = [torch.randn(num_tasks, *shape, dtype=torch.float64) for shape in shapes]
    num_masked = torch.arange(num_tasks) if ragged else torch.zeros(num_tasks)
    masks = [torch.arange(size) < size - num_masked[:, None] for size in (num_context, num_targets)]
    return pnp.Batch(*values, *masks)


def predict_batch(net, batch, **options):
    """Call `net.predict` with the tensors and masks of `batch`."""
    masks = dict(context_mask=batch.context_mask, target_mask=batch.target_mask)
    return net.predict(batch.x_context, batch.y_context, batch.x_target, **masks, **options)


def compute_loss(objective, net, batch, guide=None):
    """Return the differentiable loss. Pyro's own ELBOs need a guide, which defaults to `net.guide`."""
    if guide is None and not isinstance(objective, pnp.MLNP | pnp.SINP):
        guide = net.guide
    return objective.differentiable_loss(net.model, guide, batch)


def compute_rmse(net, tasks):
    """Return the root mean squared error of the predictive mean on 64 tasks."""
    batch = tasks.batch(64)
    residuals = predict_batch(net, batch).mean - batch.y_target
    return residuals.square().mean().sqrt().item()


def flatten_gradient(loss, parameters):
    """Return the gradient of `loss` as one vector, with zeros for unused `parameters`."""
    gradients = torch.autograd.grad(loss, list(parameters), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def flatten_parameters(module):
    """Return a detached copy of the parameters of `module` as one vector."""
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def assert_mean(samples, expected, errors=4.5):
    """Assert that the mean of independent `samples` is within `errors` standard errors of `expected`."""
    samples = torch.stack(list(samples))
    standard_error = samples.std(0) / len(samples) ** 0.5
    assert ((samples.mean(0) - expected).abs() <= errors * standard_error + 1e-9).all()


def fit_briefly(net, tasks, *arguments, recipe=None, **options):
    """Call `fit` for six small steps. `recipe` is a dict that overrides fields of that `Recipe`."""
    fields = dict(steps=6, batch_size=4, num_particles=3, validation_tasks=4, validations=3)
    recipe = pnp.Recipe("quick", "np", **fields | (recipe or {}))
    return pnp.fit(net, tasks, *arguments, recipe=recipe, progress=False, **options)


def raise_interrupt(record):
    """A `fit` callback that interrupts training at its first validation."""
    raise KeyboardInterrupt


class SineTasks(pnp.data.TaskSource):
    """y = offset + amplitude * sin(x + phase), with a random phase, 10 context points and 10 targets for each task."""

    def __init__(self, offset=0.0, amplitude=1.0):
        self.offset = offset
        self.amplitude = amplitude

    def sample(self, num_tasks, generator, split="train"):
        x = 4 * torch.rand(num_tasks, 20, 1, generator=generator) - 2
        phase = 6.3 * torch.rand(num_tasks, 1, 1, generator=generator)
        y = self.offset + self.amplitude * (x + phase).sin()
        return pnp.Batch(x[:, :10], y[:, :10], x[:, 10:], y[:, 10:])


def make_panel(series=20, length=6):
    """Return a long-format table with columns id, day and level: one noisy line of random slope for each series."""
    rng = np.random.default_rng(0)
    ids = [f"s{index}" for index in np.arange(series).repeat(length)]
    day = np.tile(np.arange(length), series)
    slope = rng.normal(size=series).repeat(length)
    noise = rng.normal(size=len(day)) / 8
    return pd.DataFrame({"id": ids, "day": day, "level": slope * day + noise})


def write_idx_files(root, dataset_name):
    """Write both splits of an MNIST-format data set where torchvision reads it: 30 copies of a crop of `PIXELS[0]`."""
    directory = root / dataset_name / "raw"
    directory.mkdir(parents=True)
    images = PIXELS[:1, :28, :28, 0].repeat(30, 0)
    image_file = struct.pack(">4i", IDX_IMAGES_MAGIC, *images.shape) + images.tobytes()
    label_file = struct.pack(">2i", IDX_LABELS_MAGIC, len(images)) + bytes(len(images))
    for split in "train", "t10k":
        (directory / f"{split}-images-idx3-ubyte").write_bytes(image_file)
        (directory / f"{split}-labels-idx1-ubyte").write_bytes(label_file)


def shorten_workloads(set_attribute=setattr):
    """Patch `fit`, `evaluate` and `MCMC` to do minimal work, so that the manual and the notebooks run in seconds."""
    original_fit = pnp.fit
    original_evaluate = pnp.evaluate
    original_mcmc = pyro.infer.MCMC

    @functools.wraps(original_fit)
    def fit(net, tasks, *arguments, recipe="tuned", **options):
        if isinstance(recipe, str):
            recipe = pnp.recipe(recipe, net, tasks)
        recipe = replace(recipe, validation_tasks=2)
        return original_fit(net, tasks, *arguments, recipe=recipe, **options | {"steps": 2, "batch_size": 2})

    def evaluate(*arguments, **options):
        return original_evaluate(*arguments, **options | {"num_batches": 2, "batch_size": 2})

    def make_mcmc(kernel, **options):
        return original_mcmc(kernel, **options | {"num_samples": 5, "warmup_steps": 5})

    set_attribute(pnp, "fit", fit)
    set_attribute(pnp, "evaluate", evaluate)
    set_attribute(pyro.infer, "MCMC", make_mcmc)
