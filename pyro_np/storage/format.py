"""Reading and writing a model's directory, atomically and with a checksum."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ..files import retry_with_backoff, write_bytes_atomically
from .migrations import MIGRATIONS

type Manifest = dict[str, Any]
type Tensors = dict[str, Tensor]

FORMAT = 2
MANIFEST = "model.json"
METRICS = "metrics.jsonl"
_CHECKSUM_LENGTH = 16
_WEIGHTS_PATTERN = re.compile(rf"weights-[0-9a-f]{{{_CHECKSUM_LENGTH}}}\.safetensors")
#: The temporary directories that a killed writer leaves.
_PARTIAL_PATTERN = re.compile(rf"\.({_WEIGHTS_PATTERN.pattern}|{MANIFEST}|{METRICS})\.\w+\.partial")


def write(directory: Path, manifest: Manifest, tensors: Tensors) -> None:
    """Replace the directory's model atomically: new weights get a new name, and the manifest is written last.

    The caller holds the directory's lock.
    """
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    content = safetensors.torch.save(copies)
    weights_name = _get_weights_name(content)
    text = json.dumps({**manifest, "format": FORMAT, "weights": weights_name}, indent=1, default=convert_to_json)
    directory.mkdir(parents=True, exist_ok=True)
    write_bytes_atomically(directory / weights_name, content)
    write_bytes_atomically(directory / MANIFEST, text.encode())
    for file in directory.iterdir():
        if _WEIGHTS_PATTERN.fullmatch(file.name) and file.name != weights_name:
            with suppress(PermissionError):  # On Windows a reader may hold it, and the next write removes it.
                file.unlink()
        elif _PARTIAL_PATTERN.fullmatch(file.name):
            shutil.rmtree(file, ignore_errors=True)


def read(directory: Path) -> tuple[Manifest, Tensors]:
    """The directory's model, migrated to the current format. The files are not changed."""
    if not (directory / MANIFEST).is_file():
        raise ValueError(f"{directory} holds no {MANIFEST}; expected a directory written by save or by pyro-np train")
    with report_load_errors(directory):
        # A run may replace the weights between our reading their name and reading them.
        manifest, tensors = retry_with_backoff(lambda: _read_files(directory), FileNotFoundError, PermissionError)
        for version in range(manifest["format"], FORMAT):
            manifest, tensors = MIGRATIONS[version](manifest, tensors)
    return manifest, tensors


def contains_model(directory: Path) -> bool:
    """Whether the directory has a model of ours. Another program's file of that name is refused, and so preserved."""
    file = directory / MANIFEST
    if not file.exists():
        return False
    with suppress(OSError, ValueError, TypeError, KeyError):
        if _WEIGHTS_PATTERN.fullmatch(json.loads(file.read_bytes())["weights"]):
            return True
    raise ValueError(f"{file} is damaged or is not pyro_np's; expected a directory without it, or one that we wrote")


def is_model_file(file: Path) -> bool:
    """Whether a file of this name belongs to a saved model."""
    return file.name in (MANIFEST, METRICS) or bool(_WEIGHTS_PATTERN.fullmatch(file.name))


def convert_to_json(value: Any) -> Any:
    """An array becomes a list, and any other object its name."""
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__qualname__", type(value).__name__)


@contextmanager
def report_load_errors(path: str | Path) -> Iterator[None]:
    """Raise whatever a damaged model causes as a `ValueError` that names it."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"cannot load {path}: {MANIFEST} is damaged; expected an entry {error}") from error
    except json.JSONDecodeError as error:
        raise ValueError(f"cannot load {path}: {MANIFEST} is damaged; expected JSON ({error})") from error
    except (OSError, ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def _read_files(directory: Path) -> tuple[Manifest, Tensors]:
    manifest = json.loads((directory / MANIFEST).read_bytes())
    if manifest["format"] not in (*MIGRATIONS, FORMAT):
        raise ValueError(
            f"its format is {manifest['format']!r}; expected at most {FORMAT}. A newer pyro_np may read it"
        )
    weights_name = manifest["weights"]
    if not _WEIGHTS_PATTERN.fullmatch(weights_name):
        raise ValueError(f"it names the weights {weights_name!r}; expected weights-<checksum>.safetensors")
    content = (directory / weights_name).read_bytes()
    if _get_weights_name(content) != weights_name:
        raise ValueError(f"{weights_name} is damaged; expected contents that match the checksum in its name")
    return manifest, safetensors.torch.load(content)


def _get_weights_name(content: bytes) -> str:
    return f"weights-{hashlib.sha256(content).hexdigest()[:_CHECKSUM_LENGTH]}.safetensors"
