"""`LinearNP` under each paper's own score, and which published figures our networks exceed."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import pyro_np as pnp
from pyro_np.evaluation import Estimate

from . import published
from .linear import IMAGES
from .records import Parts, estimate_score, markdown, read_results, select_runs
from .sources import Source, load_tasks
from .speed.contenders import timed
from .studies import si_np, tutorial

#: The study name and the comparison, by the title of the SI-NP paper's table.
_PAPER_TABLES = frozendict(
    {
        "Table 1": ("gp", si_np.GP),
        "Table 8": ("gp-attention", si_np.GP_ATTENTION),
        "Table 2": ("images", si_np.IMAGES),
        "Table 9": ("images-attention", si_np.IMAGES_ATTENTION),
        "Tables 7, 10": ("predator-prey", si_np.PREDATOR_PREY),
    }
)
_TUTORIAL_TITLE = "Tutorial"
_TUTORIAL_STUDIES = ("tutorial-gp", "tutorial-images")
#: Each paper's lower bound on the observation noise.
_PAPER_MIN_SCALE = 0.1
_TUTORIAL_MIN_SCALE = 0.01


class _Entry(NamedTuple):
    """One data set of one published table. Scores are by label."""

    title: str
    data: str
    published_scores: dict[str, float]
    our_scores: dict[str, float]
    linear_score: Estimate | None


def parts(data: Path | None = None) -> Parts:
    """The paper's image sets are parts of `linear`. ZSMM is omitted: a per-pixel basis has a fixed image size."""
    result: Parts = {}
    for name in *published.TABLE_1, "lotka-volterra":
        result[name] = partial(_train_and_score, Source(name), _PAPER_MIN_SCALE, "joint/all", data)
    for source in *tutorial.GP.sources, *tutorial.IMAGES.sources:
        if source.name in published.TUTORIAL and source.name != "zsmm":
            part = partial(_train_and_score, source, _TUTORIAL_MIN_SCALE, "summed/all", data)
            result[f"tutorial {source.name}"] = part
    return result


def _train_and_score(source: Source, min_scale: float, measure: str, data: Path | None) -> dict[str, Any]:
    tasks = load_tasks(source, data)
    net = cast(pnp.LinearNP, pnp.recipe("tuned", "linear-np", tasks).build_network(tasks, min_scale=min_scale))
    result: dict[str, Any] = {"seconds": timed(partial(pnp.fit, net, tasks, progress=False))}
    test_sets = {source.name: tasks}
    if tasks.family == "predator-prey":
        test_sets["hare-lynx"] = load_tasks(Source("hare-lynx"), data)
    batch_size = 4 if tasks.family == "image" or net.nodes > 256 else 16  # Limits the memory of one batch.
    for name, test_tasks in test_sets.items():
        report = pnp.evaluate(net, test_tasks, points="all", summed=True, num_batches=32, batch_size=batch_size)
        result[name] = report[measure]
    return result


def _get_linear_score(part: dict[str, Any], key: str) -> Estimate | None:
    return Estimate(*part[key]) if key in part else None


def _get_larger_scores(data: str, labels: Iterable[str], scoring: str, measure: str) -> dict[str, float]:
    groups = {label: select_runs(read_results("larger"), data, label) for label in labels}
    return {
        label + si_np.LONGER_SUFFIX: estimate_score(runs, scoring, measure).value
        for label, runs in groups.items()
        if runs
    }


def _iterate_paper_entries(results: dict[str, Any]) -> Iterator[_Entry]:
    linear_results = read_results("linear")
    for title, (study_name, comparison) in _PAPER_TABLES.items():
        study_results = read_results(study_name)
        for data, published_scores in comparison.published.items():
            labels = (*published_scores, si_np.LONGER_LABEL)
            groups = {label: comparison.select_runs(study_results, data, label) for label in labels}
            scores = {label: estimate_score(runs, data, "joint/all").value for label, runs in groups.items() if runs}
            scores |= _get_larger_scores(data, published_scores, data, "joint/all")
            if data in IMAGES:
                linear_score = _get_linear_score(linear_results[data], "joint/all")
            else:
                training_data = "lotka-volterra" if data == "hare-lynx" else data
                linear_score = _get_linear_score(results.get(training_data, {}), data)
            if scores:
                yield _Entry(title, data, published_scores, scores, linear_score)


def _iterate_tutorial_entries(results: dict[str, Any]) -> Iterator[_Entry]:
    runs = [run for name in _TUTORIAL_STUDIES for run in read_results(name)]
    labels = {run["settings"]["label"] for run in runs}
    for data, published_scores in published.TUTORIAL.items():
        scores = {label: estimate_score(select_runs(runs, data, label), "test", "summed/all").value for label in labels}
        scores |= _get_larger_scores(data, published_scores, "test", "summed/all")
        linear_score = _get_linear_score(results.get(f"tutorial {data}", {}), data)
        yield _Entry(_TUTORIAL_TITLE, data, published_scores, scores, linear_score)


def _find_best_score(entry: _Entry, comparable_entries: list[_Entry]) -> float:
    """Return the best score of any of our networks on the data of `entry`."""
    scores = [score for other in comparable_entries if other.data == entry.data for score in other.our_scores.values()]
    if entry.linear_score:
        scores.append(entry.linear_score.value)
    return max(scores)


def _classify_figure(entry: _Entry, label: str, best_score: float) -> str:
    """Return what reaches the published score of `label`: the "same" architecture, an "other" one, or none."""
    same_scores = [score for name, score in entry.our_scores.items() if name.removesuffix(si_np.LONGER_SUFFIX) == label]
    if max(same_scores) >= entry.published_scores[label]:
        return "same"
    if best_score >= entry.published_scores[label]:
        return "other"
    return "**none**"


def _format_linear_score(entry: _Entry) -> str:
    if entry.linear_score is None:
        return ""
    value, error = entry.linear_score
    digits = 1 if entry.title == _TUTORIAL_TITLE else 3
    return f"{value:.{digits}f} ± {error:.{digits}f}"


def table(results: dict[str, Any]) -> str:
    rows = []
    outcomes = []
    # The two papers use different scores, so entries are compared only within a paper.
    for entries in list(_iterate_paper_entries(results)), list(_iterate_tutorial_entries(results)):
        for entry in entries:
            best_score = _find_best_score(entry, entries)
            cells = []
            for label, score in entry.published_scores.items():
                outcome = _classify_figure(entry, label, best_score)
                outcomes.append(outcome)
                cells.append(f"{label.split(',')[0]} {score:g} ({outcome})")
            data_title = entry.data.removeprefix("gp-tutorial-")
            rows.append([entry.title, data_title, ", ".join(cells), _format_linear_score(entry)])
    num_same = outcomes.count("same")
    num_any = num_same + outcomes.count("other")
    summary = (
        f"**Of {len(outcomes)} published figures, the same kind of network passes {num_same}, "
        f"and some network of ours {num_any}.**"
    )
    return summary + "\n\n" + markdown(["Source", "Data", "Published, and what passes it", "`LinearNP`"], rows)
