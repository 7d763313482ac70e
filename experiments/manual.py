"""The manual's tables and figures, generated from the stored results."""

import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from . import (
    claims,
    convlnp,
    gap,
    headlines,
    kills,
    linear,
    muon,
    optimization,
    pictures,
    posteriors,
    pretrained,
    priors,
    programs,
    robustness,
    sbibm,
    scoreboard,
    tables,
)
from .records import Result, read_results
from .speed import compiled as speed_compiled
from .speed import linear as speed_linear
from .speed import run as speed
from .studies import STUDIES, Study

#: Experiments that are measured and stored one named part at a time. Each module defines `parts(data)` and
#: `table(results)`, and optionally `figure(results)`.
MULTIPART_EXPERIMENTS: frozendict[str, ModuleType] = frozendict(
    {
        "linear": linear,
        "robustness": robustness,
        "programs": programs,
        "tables": tables,
        "posteriors": posteriors,
        "sbibm": sbibm,
        "optimization": optimization,
        "priors": priors,
        "muon": muon,
        "gap": gap,
        "kills": kills,
        "convlnp": convlnp,
        "scoreboard": scoreboard,
        "speed-compiled": speed_compiled,
        "speed-linear": speed_linear,
    }
)
DOCS = pictures.DIRECTORY.parent
PAGES = (pictures.README, *sorted(DOCS.glob("*.md")))
#: A generated block: `<!-- NAME -->`, its text, and `<!-- end -->`. "NAME 2" is the second of NAME's tables.
_BLOCK = re.compile(
    r"(?<=^<!-- )(?!end)(?P<name>[\w-]+)(?: (?P<table_number>\d))? -->\n.*?(?=^<!-- end -->)", re.DOTALL | re.MULTILINE
)


def save_study_figures(study: Study, results: list[Result], stem: Path) -> list[Path]:
    """Save each figure of `study` as `STEM-NAME.png`, and return the paths."""
    figures = {Path(f"{stem}-{name}.png"): figure for name, figure in study.draw_figures(results).items() if figure}
    for path, figure in figures.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=80, bbox_inches="tight")
    return list(figures)


def save_multipart_figure(name: str) -> None:
    """Save the figure of the experiment `name`, if it defines one."""
    module = MULTIPART_EXPERIMENTS[name]
    if hasattr(module, "figure"):
        module.figure(read_results(name)).savefig(pictures.DIRECTORY / f"{name}.png", dpi=90)


def render_page(page: str) -> str:
    """Return the Markdown text `page` with every generated block regenerated."""

    def render_block(block: re.Match) -> str:
        opening_line = block[0].split("\n")[0]
        text = _format_block(block["name"])
        if block["table_number"]:
            text = text.split("\n\n")[int(block["table_number"]) - 1]
        return f"{opening_line}\n\n{text}\n\n"

    return _BLOCK.sub(render_block, page)


def regenerate_docs() -> None:
    """Rewrite every generated table and figure in the README and under docs/."""
    for path in PAGES:
        path.write_text(render_page(path.read_text(encoding="utf-8")), encoding="utf-8")
    for name, study in STUDIES.items():
        save_study_figures(study, read_results(name), pictures.DIRECTORY / name)
    for name in MULTIPART_EXPERIMENTS:
        save_multipart_figure(name)


def _format_block(name: str) -> str:
    if name in claims.SECTIONS:
        return claims.SECTIONS[name]({study: read_results(study) for study in (*STUDIES, "gp-paper")})
    if name == "headlines":
        return headlines.format_headlines()
    if name == "pretrained":
        return pretrained.format_table()
    if name == "speed":  # A training case stands once, beside its compiled step if that has been measured.
        return speed.format_table(read_results(name), omitted_cases=read_results("speed-compiled"))
    formatters: dict[str, Callable[[Any], str]] = {key: module.table for key, module in MULTIPART_EXPERIMENTS.items()}
    formatters |= {key: study.format_table for key, study in STUDIES.items()}
    return formatters[name](read_results(name))
