"""Atomic file writes, retries with backoff, and directory locks."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

lazy import filelock

LOCK_FILE_NAME = ".lock"
# Delays of `_BACKOFF_SECONDS * (2**attempt - 1)` total 1.2 s, which outlasts another process's read or rename.
_MAX_RETRIES = 8
_BACKOFF_SECONDS = 0.005
#: Characters of a file's name kept in its temporary directory's name, which must fit the 255-byte limit.
_MAX_PREFIX_LENGTH = 40


@contextmanager
def write_atomically(file: Path) -> Iterator[Path]:
    """Yield a temporary path with the name of `file`. If the block succeeds, fsync it and rename it over `file`."""
    file = file.resolve()  # Replace a symlink's target, and keep the symlink.
    prefix = f".{file.name[:_MAX_PREFIX_LENGTH]}."
    with TemporaryDirectory(suffix=".partial", prefix=prefix, dir=file.parent) as directory:
        temporary_file = Path(directory, file.name)
        yield temporary_file
        with temporary_file.open("r+b") as stream:
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(file, temporary_file)
        # Windows raises PermissionError while a reader has `file` open.
        retry_with_backoff(lambda: temporary_file.replace(file), PermissionError)


def write_bytes_atomically(file: Path, content: bytes) -> None:
    with write_atomically(file) as temporary_file:
        temporary_file.write_bytes(content)


def retry_with_backoff[T](action: Callable[[], T], *errors: type[Exception]) -> T:
    """Call `action`, and retry on `errors` with exponential backoff. The last attempt's error propagates."""
    for attempt in range(_MAX_RETRIES):
        with suppress(*errors):
            return action()
        time.sleep(_BACKOFF_SECONDS * (2**attempt - 1))
    return action()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold an exclusive advisory lock on it, or raise if another writer holds one.

    The operating system releases the lock of a killed process. A new directory that stayed empty is removed on exit.
    """
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"{directory} is a file; expected a directory")
    is_new = not directory.exists()
    lock = filelock.FileLock(directory / LOCK_FILE_NAME, timeout=0)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise ValueError(f"{directory} is in use by another run; expected a separate directory for each run") from error
    try:
        yield
    finally:
        if is_new and os.listdir(directory) == [LOCK_FILE_NAME]:
            shutil.rmtree(directory, ignore_errors=True)
        lock.release()
