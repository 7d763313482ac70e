"""The studies that are grids of runs."""

from typing import Protocol

from ..figures import Figures
from ..records import Result
from ..run import Run
from . import collapse, context_size, estimators, larger, particles, si_np, tutorial


class Study(Protocol):
    def get_runs(self, published: bool) -> list[Run]:
        """Return the standard grid, or that of the published protocol."""

    def format_table(self, results: list[Result]) -> str:
        """Return one or more Markdown tables, separated by blank lines."""

    def draw_figures(self, results: list[Result]) -> Figures:
        """Return the figures by name."""


STUDIES: dict[str, Study] = {
    "gp": si_np.GP,
    "gp-attention": si_np.GP_ATTENTION,
    "images": si_np.IMAGES,
    "images-attention": si_np.IMAGES_ATTENTION,
    "predator-prey": si_np.PREDATOR_PREY,
    "context-size": context_size,
    "particles": particles,
    "latent-size": si_np.LATENT_SIZE,
    "collapse": collapse,
    "estimators": estimators,
    "tutorial-gp": tutorial.GP,
    "tutorial-images": tutorial.IMAGES,
    "larger": larger,
}
