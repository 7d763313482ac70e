"""Covariates as further inputs: a number or a boolean as itself, and a category by one-hot encoding."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from .io.parsing import ColumnParser, ParseOptions

MAX_INPUTS = 64

#: A covariate's categories or its value type, or None before training has determined that.
type Encoding = list[str] | str | None


class EncodedCovariates(NamedTuple):
    #: `[rows, inputs]`.
    inputs: np.ndarray
    encodings: dict[str, Encoding]
    #: The covariates that vary within some series of the training table.
    time_varying: list[str]


def encode_covariates(
    parsers: Mapping[str, ColumnParser],
    encodings: Mapping[str, Encoding],
    time_varying: Collection[str] | None,
    series_index: np.ndarray,
    options: ParseOptions,
) -> EncodedCovariates:
    """Encode each covariate in `encodings`. An encoding that is None is inferred, as is `time_varying`."""
    blocks = [np.empty((len(series_index), 0))]
    final_encodings: dict[str, Encoding] = {}
    final_time_varying = []
    for name, encoding in encodings.items():
        parser = parsers[name]
        if isinstance(encoding, list) or (encoding is None and parser.is_categorical):
            values, encoding = _index_categories(parser, encoding)
        else:
            values = parser.parse_values(options)
            encoding = encoding or parser.value_type
            if parser.value_type != encoding:
                parser.refuse(~np.isnan(values), f"expected a {encoding}")

        groups = pd.Series(values).groupby(series_index)
        lowest = groups.transform("min").to_numpy()
        highest = groups.transform("max").to_numpy()
        if (lowest < highest).any() if time_varying is None else name in time_varying:
            final_time_varying.append(name)
            reason = "this covariate varies within training series; expected its value on every row"
        else:
            values = np.where(lowest == highest, lowest, values)
            reason = "expected a covariate on every row, or one value for its whole series"
        if np.isnan(values).any():
            parser.refuse(np.isnan(values), reason)

        blocks.append(_encode_one_hot(values, len(encoding)) if isinstance(encoding, list) else values[:, None])
        final_encodings[name] = encoding
    inputs = np.hstack(blocks)
    if inputs.shape[1] > MAX_INPUTS:
        raise ValueError(f"the covariates make {inputs.shape[1]} inputs; expected at most {MAX_INPUTS}")
    return EncodedCovariates(inputs, final_encodings, final_time_varying)


def _index_categories(parser: ColumnParser, categories: list[str] | None) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the categories, or NaN if it is missing, and the categories."""
    labels = parser.parse_categories()
    categories = categories or sorted(set(labels) - {""})
    if len(categories) > MAX_INPUTS:
        name = parser.column.name
        raise ValueError(f"column {name!r} has {len(categories):,} categories; expected at most {MAX_INPUTS}")
    indices = pd.Index(categories).get_indexer(labels)
    is_unseen = (indices < 0) & (labels != "")
    if is_unseen.any():
        parser.refuse(is_unseen, f"training saw no such category; expected one of {categories}")
    return np.where(indices < 0, np.nan, indices), categories


def _encode_one_hot(indices: np.ndarray, category_count: int) -> np.ndarray:
    """One indicator for each category, except that two categories share one."""
    first_category = 1 if category_count == 2 else 0
    return (indices[:, None] == np.arange(first_category, category_count)).astype(float)
