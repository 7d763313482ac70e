"""Seeded random streams that leave the global generators' state unchanged, and counter-based random numbers."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

#: Serializes threads' access to torch's global generators and Pyro's handler stack, which are process-wide.
GLOBAL_STATE_LOCK = threading.RLock()

#: torch's CPU generator reads only 32 bits of a seed.
_SEED_BYTES = 4
# The constants of SplitMix64, as signed 64-bit integers: its increment, and each round's (shift, multiplier).
_SPLITMIX_INCREMENT = -0x61C8864680B583EB
_SPLITMIX_ROUNDS = ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1))
#: The low bits of a counter that hold the sample index. The 32-bit seed above them still fits a signed int64.
_SAMPLE_INDEX_BITS = 31
#: The resolution of a uniform variate. With 2**23 bins, each bin's midpoint is exact in float32.
_UNIFORM_BINS = 2**23


def derive_seed(*parts: object) -> int:
    """Hash `parts` with SHA-256 to a 32-bit seed, so that each tuple of parts names a stream of its own."""
    stream_name = " ".join(map(str, parts))
    digest = hashlib.sha256(stream_name.encode()).digest()
    return int.from_bytes(digest[:_SEED_BYTES], "little")


@contextmanager
def use_seed(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch's global generators, which Pyro draws from, and restore them afterwards."""
    on_gpu = device is not None and device.type == "cuda"
    with GLOBAL_STATE_LOCK, torch.random.fork_rng(devices=[device] if on_gpu else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the state of the CPU's generator on exit, and of every GPU's if CUDA is initialized."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with GLOBAL_STATE_LOCK, torch.random.fork_rng(devices=gpus, device_type="cuda"):
        yield


@contextmanager
def use_cpu() -> Iterator[None]:
    """Make the CPU the default device. Task sources need it, because their generators are on the CPU."""
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield


def hash_keys(keys: Tensor) -> Tensor:
    """Hash int64 keys with one step of SplitMix64, in torch's wrapping signed arithmetic."""
    keys = keys + _SPLITMIX_INCREMENT
    for shift, multiplier in _SPLITMIX_ROUNDS:
        # torch's `>>` extends the sign. Clearing the top bits makes it a logical shift.
        shifted = (keys >> shift) & ((1 << (64 - shift)) - 1)
        keys = (keys ^ shifted) * multiplier
    return keys


def sample_keyed_normal(keys: Tensor, num_samples: int, seed: int) -> Tensor:
    """Counter-based standard normal noise `[num_samples, *keys.shape]`, by the inverse CDF of hashed counters.

    Each value depends only on `seed`, its sample index and its key. A sequential generator's values would change
    whenever a task or a grid cell is added to the batch.
    """
    counters = torch.arange(num_samples, device=keys.device) + (derive_seed(seed) << _SAMPLE_INDEX_BITS)
    sample_hashes = hash_keys(counters).view(-1, *[1] * keys.dim())
    bins = hash_keys(sample_hashes + hash_keys(keys)) & (_UNIFORM_BINS - 1)
    uniform = (bins.float() + 0.5) / _UNIFORM_BINS
    return torch.special.ndtri(uniform)
