"""Builders of the files in `format_1/`, which commit 323c271 wrote by running this module as a script.

The tests use the same sources, networks and queries, so this module calls only names that release shows.
"""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import pyro_np as pnp

SMALL_SIZES = dict(waves=8, rank=2, width=8)
RUN_STEPS = 8
CACHED_TASK_COUNT = 12


class InterruptedRun(Exception):
    pass


class SeasonalTasks(pnp.data.TaskSource):
    def sample(self, num_tasks, generator, split="train"):
        x = 4 * torch.rand(num_tasks, 30, 1, generator=generator) - 2
        phase = 6.3 * torch.rand(num_tasks, 1, 1, generator=generator)
        y = (20 * x + phase).sin()
        return pnp.Batch(x[:, :20], y[:, :20], x[:, 20:], y[:, 20:])


def simulate_growth(x):
    rate = pyro.sample("rate", dist.LogNormal(1.0, 0.4))
    offset = pyro.sample("offset", dist.Uniform(-1.0, 1.0))
    return pyro.sample("y", dist.Normal(offset + torch.sigmoid(rate * x), 0.1).to_event(2))


def make_program_tasks(**options):
    return pnp.data.ProgramTasks(simulate_growth, infer=["rate", "offset"], **options)


def make_image_tasks():
    generator = torch.Generator().manual_seed(0)
    prototypes = torch.rand(3, 4, 4, generator=generator)
    labels = torch.randint(3, (200,), generator=generator)
    images = 200 * prototypes[labels] + 50 * torch.rand(200, 4, 4, generator=generator)
    return pnp.data.ImageTasks(images.to(torch.uint8))


def make_table(outcome="real", seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"id": np.arange(12).repeat(12), "t": np.tile(np.arange(12.0), 12)})
    frame["arm"] = np.where(frame.id % 2 == 0, "control", "treated")
    frame["dose"] = rng.random(len(frame)).round(2)
    signal = rng.normal(2, 0.3, 12)[frame.id] + frame.t / 10 + 0.3 * np.sin(frame.t * np.pi / 2) + frame.dose / 2
    noisy = signal + rng.normal(0, 0.1, len(frame))
    values = dict(real=noisy, positive=np.exp(noisy), count=rng.poisson(np.exp(signal - 1)))
    return frame.assign(y=values[outcome])


def make_table_tasks(outcome="real"):
    options = dict(covariates=["arm", "dose"], season=4.0) if outcome == "real" else dict(season=None)
    return pnp.data.TableTasks(make_table(outcome), "id", "t", "y", outcome=outcome, origin="shared", **options)


#: For each saved model: its source, the network's class and the network's options.
MODELS = {
    "curves": (pnp.data.GPTasks, pnp.LinearNP, dict(SMALL_SIZES, nodes=8)),
    "components": (pnp.data.GPTasks, pnp.LinearNP, dict(SMALL_SIZES, components=3)),
    "seasons": (SeasonalTasks, pnp.LinearNP, dict(SMALL_SIZES, nodes=16)),
    "images": (make_image_tasks, pnp.LinearNP, dict(components=3, rank=2)),
    "sites": (make_program_tasks, pnp.LinearNP, dict(width=8, nodes=16)),
    "table": (make_table_tasks, pnp.LinearNP, dict(min_scale=1e-3)),
    "table-positive": (lambda: make_table_tasks("positive"), pnp.LinearNP, dict(min_scale=1e-3)),
    "table-count": (lambda: make_table_tasks("count"), pnp.LinearNP, dict(min_scale=1e-3)),
    "table-tnp": (make_table_tasks, pnp.TNP, dict(width=8, heads=2, layers=1)),
}
#: The same for each run that was stopped at its second validation.
RUNS = {
    "run-gp": MODELS["curves"],
    "run-gp-np": (pnp.data.GPTasks, pnp.NP, dict(width=16, latent_dim=4)),
    "run-program": MODELS["sites"],
}


def train(specification, **options):
    make_tasks, network_class, network_options = specification
    tasks = make_tasks()
    batch = tasks.batch(1, "train")
    torch.manual_seed(0)
    net = network_class(batch.x_dim, batch.y_dim, **network_options)
    if network_class is not pnp.LinearNP or tasks.family not in ("image", "table"):
        recipe = pnp.recipe("tuned", net, tasks)
        options["recipe"] = replace(recipe, steps=RUN_STEPS, batch_size=4, validations=4, validation_tasks=4)
    pnp.fit(net, tasks, progress=False, **options)
    return net


def compute_predictions(name, net):
    """Means, standard deviations and, where they apply, posterior draws or a table's quantiles."""
    if name.startswith("table"):
        outcome = name.removeprefix("table-") if name in ("table-positive", "table-count") else "real"
        frame = make_table(outcome, seed=1).head(24)
        predictions = pnp.predict_table(net, frame.assign(y=frame.y.mask(frame.t >= 8)))
        return {column: predictions[column].tolist() for column in ("y_mean", "y_std", "y_q05", "y_q95")}
    if name == "images":
        pixels = torch.cartesian_prod(*[torch.linspace(0, 1, 4)] * 2)
        image = make_image_tasks().images["test"][0].flatten() / 255
        prediction = net.predict(pixels[:6], image[:6], pixels[6:])
        return {"mean": prediction.mean.tolist(), "stddev": prediction.stddev.tolist()}
    known = net.condition([-1.0, 0.0, 0.4, 1.5], [0.1, 0.5, 0.8, 0.9])
    prediction = known.predict([-1.5, 0.2, 1.0, 2.6], extrapolate=True)
    values = {"mean": prediction.mean, "stddev": prediction.stddev, "functions": prediction.functions()[:3]}
    if name in ("sites", "run-program"):
        values |= {site: draws.mean() for site, draws in known.draws(20_000).items()}
    return {key: value.tolist() for key, value in values.items()}


def interrupt_halfway(record):
    if record["step"] == RUN_STEPS // 2:
        raise InterruptedRun


def write_fixtures(output_directory):
    expected = {}
    for name, specification in MODELS.items():
        net = train(specification, out=output_directory / name)
        expected[name] = compute_predictions(name, net)
    for name, specification in RUNS.items():
        with suppress(InterruptedRun):
            train(specification, out=output_directory / name, callback=interrupt_halfway)
        expected[name] = compute_predictions(name, train(specification))
    cached_tasks = make_program_tasks(keep=CACHED_TASK_COUNT, cache=output_directory / "cache.safetensors")
    expected["cache"] = cached_tasks.batch(2, "train").y_target.tolist()
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
