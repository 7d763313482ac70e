"""Training and packaging the models that ship with the package."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyro_np as pnp
from pyro_np.zoo import MODEL_DIRECTORY

from .records import markdown

#: The options of `pyro-np train` for each model.
OPTIONS = {
    "gp-rbf/linear-np": "--data gp-rbf --model linear-np --steps 1500",
    "gp-matern/linear-np": "--data gp-matern --model linear-np --steps 1500",
    "mnist/linear-np": "--data mnist --model linear-np --min-scale 0.1 --components 16 --rank 32",
    "gp-rbf/np": "--data gp-rbf --model np --objective si --min-scale 0.1",
    "gp-rbf/np-guided": "--data gp-rbf --model np --objective si --min-scale 0.1 --guide on-prior --steps 2000",
    "gp-rbf/attn-np": "--data gp-rbf --model attn-np --objective si --min-scale 0.1",
    "gp-rbf/conv-cnp": "--data gp-rbf --model conv-cnp",
    "gp-tutorial-mixture/conv-np": "--data gp-tutorial-mixture --model conv-np --objective ml",
    "fashion-mnist/np": "--data fashion-mnist --model np --objective si --min-scale 0.1",
}
#: The general Matern priors, by their number of inputs.
GENERAL_PRIORS = frozendict({f"gp-general-{x_dim}d/linear-np": x_dim for x_dim in (1, 2, 3, 6)})
NAMES = (*OPTIONS, *GENERAL_PRIORS)
#: Their tasks: each prior is log-uniform, and the noise is a fraction of the amplitude.
_GENERAL_TASKS: frozendict[str, Any] = frozendict(
    x_range=(0, 1), context=(0, 60), lengthscale=(0.05, 3), amplitude=(0.5, 5), noise=(0.001, 0.5)
)
_GENERAL_NETWORK: frozendict[str, Any] = frozendict(nodes=256, min_scale=1e-4, seasonal=False)
#: Their hyperparameters vary far more than a new basis's, which takes a larger rate than the default.
_GENERAL_RECIPE: frozendict[str, Any] = frozendict(
    steps=500, batch_size=8, adam_rate=0.025, validations=2, validation_tasks=16
)
_MEASURES = ("joint/all", "joint/held_out", "marginal/held_out")
_NUM_BATCHES = 64
_GENERAL_NUM_BATCHES = 24


def train_models(work_directory: Path, names: list[str]) -> None:
    """Train or resume each model under `work_directory`, and save it into the package with its command and scores."""
    for name in names:
        run_directory = work_directory / name
        is_general = name in GENERAL_PRIORS
        command = _train_general_prior(name, run_directory) if is_general else _run_command(name, run_directory)
        net = pnp.load(run_directory)
        guide = pnp.load_guide(run_directory, net) if "--guide" in command else None
        num_batches = _GENERAL_NUM_BATCHES if is_general else _NUM_BATCHES
        report = pnp.evaluate(net, pnp.data.load_evaluation_source(net), guide, num_batches=num_batches)
        scores = {measure: str(report[measure]) for measure in _MEASURES}
        # The data path is specific to this machine, so it is not shipped.
        net.provenance.update(command=command, scores=scores, path=None)
        pnp.save(MODEL_DIRECTORY / name, net, guide)


def _run_command(name: str, run_directory: Path) -> str:
    command = [sys.executable, "-m", "pyro_np", "train", *OPTIONS[name].split(), "--resume", "--out"]
    subprocess.run([*command, str(run_directory)], check=True)
    return f"pyro-np train {OPTIONS[name]}"


def _train_general_prior(name: str, run_directory: Path) -> str:
    tasks = pnp.data.load("gp-matern", x_dim=GENERAL_PRIORS[name], **_GENERAL_TASKS)
    recipe = replace(pnp.recipe("tuned", "linear-np", tasks), **_GENERAL_RECIPE)
    net = recipe.build_network(tasks, **_GENERAL_NETWORK)
    pnp.fit(net, tasks, recipe=recipe, out=run_directory, resume=True)
    return f"python -m experiments pretrained --only {name}"


def format_table() -> str:
    rows = []
    for name in NAMES:
        provenance = pnp.pretrained(name).provenance
        scores = [score.replace("+-", "±") for score in provenance["scores"].values()]
        rows.append([f"`{name}`", f"`{OPTIONS[name]}`" if name in OPTIONS else "", *scores])
    return markdown(["Name", "Options of `pyro-np train`", "Joint, all", "Joint, held out", "Marginal, held out"], rows)
