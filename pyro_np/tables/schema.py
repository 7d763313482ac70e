"""What a network remembers of the table that it was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..source import Network, Schema
from .table import Columns

#: A key of `likelihoods.OUTCOMES` for all outputs, or one for each.
type Outcome = str | Sequence[str]
#: The period of a season, or those of several.
type Season = float | Sequence[float] | None


@dataclass(frozen=True)
class TableSchema(Schema):
    """It holds no rows and no series names."""

    columns: Columns
    #: The options `decimal` and `day_first` that the table was read with.
    read_options: Mapping[str, Any]
    outcome: Outcome
    season: Season
    #: For each input, the intervals without a training row. None if they were not recorded.
    x_gaps: list[list[list[float]]] | None
    #: The encoded fingerprints of the series that it has been trained on.
    seen: str

    def to_json(self) -> dict[str, Any]:
        columns = self.columns._asdict() | {"covariates": dict(self.columns.covariates)}
        return vars(self) | {"columns": columns}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> TableSchema:
        return cls(**{**fields, "columns": Columns(**fields["columns"])})


def get_table_schema(net: Network) -> TableSchema:
    if not isinstance(net.schema, TableSchema):
        raise ValueError("the network was trained on other tasks, or on nothing; expected a table")
    return net.schema


def list_outcomes(outcome: Outcome, y_dim: int) -> list[str]:
    """The outcome of each output."""
    outcomes = [outcome] if isinstance(outcome, str) else list(outcome)
    if len(outcomes) not in (1, y_dim):
        raise ValueError(f"outcome is {outcomes}; expected one name, or one for each of the {y_dim} outputs")
    return outcomes if len(outcomes) == y_dim else outcomes * y_dim


def list_periods(season: Season) -> list[float]:
    return [] if season is None else np.ravel(season).tolist()
