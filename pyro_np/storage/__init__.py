"""Saved models: a directory with `model.json` and the safetensors file that it names. No pickle is run."""

from .format import FORMAT, MANIFEST, METRICS, contains_model, is_model_file, read, write
from .models import load, load_guide, save, serialize

__all__ = [
    "FORMAT",
    "MANIFEST",
    "METRICS",
    "contains_model",
    "is_model_file",
    "load",
    "load_guide",
    "read",
    "save",
    "serialize",
    "write",
]
