"""Small trained models that ship with the package."""

from pathlib import Path

from . import storage
from .checks import check_choice
from .guides import Guide
from .models import NeuralProcess

MODEL_DIRECTORY = Path(__file__).parent / "trained"


def pretrained(name: str) -> NeuralProcess:
    """A trained network, such as "gp-rbf/np". Its `provenance` holds the "command" that made it and its "scores".

    The error for an unknown `name` lists the available ones.

    >>> pnp.pretrained("gp-rbf/linear-np").provenance["command"]
    'pyro-np train --data gp-rbf --model linear-np --steps 1500'
    """
    return storage.load(_get_model_directory(name))


def pretrained_guide(name: str, net: NeuralProcess) -> Guide | None:
    """The guide that was trained with `pretrained(name)`, attached to `net`."""
    return storage.load_guide(_get_model_directory(name), net)


def _get_model_directory(name: str) -> Path:
    manifests = MODEL_DIRECTORY.glob(f"*/*/{storage.MANIFEST}")
    names = sorted(manifest.parent.relative_to(MODEL_DIRECTORY).as_posix() for manifest in manifests)
    return MODEL_DIRECTORY / check_choice("pretrained model", name, names)
