"""Recognizing the series that a network was trained on, without storing them."""

import base64
import zlib

import numpy as np

from .table import Table


def compute_fingerprints(table: Table, series: np.ndarray) -> np.ndarray:
    """The CRC-32 of each series' name and first observed row."""
    first_rows = table.observed_rows[table.observed_offsets[series]]
    values = np.nan_to_num(np.hstack([table.x[first_rows], table.y[first_rows]])).astype("<f4")
    checksums = [zlib.crc32(name.encode() + row.tobytes()) for name, row in zip(table.ids[series], values, strict=True)]
    return np.array(checksums, "<u4")


def encode_fingerprints(fingerprints: np.ndarray) -> str:
    return base64.b64encode(fingerprints.tobytes()).decode()


def decode_fingerprints(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u4")
