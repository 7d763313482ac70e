"""Option filtering and figure output, shared by the subcommands."""

from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure

from ..files import write_atomically

#: Gives a figure of 8 inches a width of 880 pixels, which suits a README or a screen.
_FIGURE_DPI = 110


def given(**options: Any) -> dict[str, Any]:
    """The options that are not None, so that the Python API's defaults apply to the rest."""
    return {name: value for name, value in options.items() if value is not None}


def create_figure(width: float, height: float) -> Figure:
    """A figure of that size in inches. It is not registered with pyplot, so it needs no GUI backend."""
    return Figure((width, height), layout="constrained")


def save_figure(figure: Figure, file: Path) -> None:
    """Write `figure` atomically, in the format that the suffix of `file` names, or PNG if it has none."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(file) as temporary_file:
        figure.savefig(temporary_file, dpi=_FIGURE_DPI, format=file.suffix[1:] or "png")
