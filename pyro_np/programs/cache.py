"""The file in which a slow program's simulations are kept for later runs."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ..files import write_bytes_atomically

#: The entry that identifies the simulations.
FINGERPRINT_KEY = "mark"


def read_cache(path: Path, fingerprint: Tensor) -> dict[str, Tensor] | None:
    """The tensors in `path`, or None unless it is a cache with this fingerprint."""
    try:
        tensors = safetensors.torch.load_file(path)
    except safetensors.SafetensorError, FileNotFoundError:
        return None
    saved_fingerprint = tensors.pop(FINGERPRINT_KEY, fingerprint[:0])
    return tensors if torch.equal(saved_fingerprint, fingerprint) else None


def load_or_simulate(
    path: Path, fingerprint: Tensor, simulate: Callable[[], dict[str, Tensor]], description: str
) -> dict[str, Tensor]:
    """Read the cache, or simulate and write it. A file that holds anything else is refused and left alone."""
    if path.exists():
        tensors = read_cache(path, fingerprint)
        if tensors is None:
            raise ValueError(f"{path} holds other tasks than {description}; expected a new file")
        return tensors
    try:  # A path that cannot be written must fail before the simulations are paid for.
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ValueError(f"the cache {path} cannot be written ({error}); expected a writable path") from error
    tensors = simulate()
    contents = {name: values.contiguous() for name, values in tensors.items()} | {FINGERPRINT_KEY: fingerprint}
    write_bytes_atomically(path, safetensors.torch.save(contents))
    return tensors
