"""The README's headline figures, as sentences filled in from the stored results."""

from statistics import mean

from . import published
from .posteriors import DENSITY_PROGRAMS
from .records import read_results
from .speed.compiled import compute_ratio


def format_headlines() -> str:
    sentences = _describe_curves(), _describe_images(), _describe_posteriors(), _describe_tables(), _describe_step()
    return "\n".join(f"- {sentence}" for sentence in sentences)


def _describe_curves() -> str:
    result = read_results("linear")["rbf"]
    return (
        f"On RBF curves, [`LinearNP`](docs/linear-np.md#scores) reaches a log density of "
        f"{result['joint/held_out'][0]:.2f} per held-out point after {result['seconds']:.0f} s of training. The exact "
        f"GP, which is told each task's hyperparameters, reaches {result['exact_gp/joint/held_out'][0]:.2f}. For "
        f'"Flow Matching Neural Processes", a public rerun of its code reports {published.FLOWNP_RERUN} and an '
        f"ablation in the paper {published.FLOWNP_ABLATION}. We know both figures second-hand."
    )


def _describe_images() -> str:
    result = read_results("linear")["mnist"]
    (attentive,) = (
        run["scores"]["mnist"]["joint/all"][0]
        for run in read_results("images-attention")
        if (run["settings"]["source"]["name"], run["settings"]["label"]) == ("mnist", "SI-ANP")
    )
    return (
        f"On MNIST, by the paper's score, `LinearNP` reaches {result['joint/all'][0]:.2f} after "
        f"{result['seconds']:.0f} s. That is above the paper's SI-NP at {published.TABLE_2['mnist']['SI-NP']}, and "
        f"below [our SI-NP with attention](docs/reproduction.md#images-with-attention-images-attention) at "
        f"{attentive:.2f}."
    )


def _describe_posteriors() -> str:
    results = read_results("posteriors")
    nuts_ratios = []
    smc_ratios = []
    for name in DENSITY_PROGRAMS:
        speed = results[f"speed: {name}"]
        nuts_ratios.append(results[f"NUTS: {name}"]["seconds"] / speed["trained"])
        smc_ratios.append(speed["from the prior"] / speed["trained"])
    return (
        f"On four programs, a trained [`ProgramNP`](docs/programs.md#figures) gives 1,000 corrected posterior draws "
        f"{min(smc_ratios):.0f} to {max(smc_ratios):.0f} times as fast as our own sequential Monte Carlo from the "
        f"prior, and {round(min(nuts_ratios), -1):,.0f} to {round(max(nuts_ratios), -1):,.0f} times as fast as Pyro's "
        "NUTS."
    )


def _describe_tables() -> str:
    splits = [*part for name, part in read_results("tables").items() if name.startswith("gp ")]
    gain = mean(split["ours"] - split["gp"] for split in splits)
    return (
        f"On [four public tables](docs/your-data.md#figures), the default model's log density per held-out row is "
        f"{gain:.2f} above that of a GP fitted by empirical Bayes."
    )


def _describe_step() -> str:
    results = read_results("speed-compiled")
    one_particle, all_particles = (
        compute_ratio(results[name]["ms"], "compiled") for name in ("gp, np, si", "gp, np, si, all particles")
    )
    return (
        f"[The paper's SI-NP training step](docs/speed.md#the-compiled-step), compiled, is {one_particle:.1f} times as "
        "fast as the faster of plain PyTorch and `neuralprocesses`. It backpropagates through one resampled particle, "
        f"which is unbiased but noisier; through all of them it is {all_particles:.1f} times as fast."
    )
