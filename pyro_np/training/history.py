"""What a run logged."""

from typing import Any

from .. import plot
from ..models import NeuralProcess


class History:
    """One record for each validation. `history["log_likelihood"]` is that column as a list.

    A record holds `step`, `seconds`, `loss` (the objective's, per point, since the last record), `skipped`
    (steps dropped so far as not finite), and on fixed validation tasks `log_likelihood` (estimated per point
    by importance sampling, since Eq. 12's value is not one) and `ess`.
    """

    def __init__(self, records: list[dict[str, float]]) -> None:
        self.records = records

    @classmethod
    def of(cls, net: NeuralProcess) -> History:
        """The history of the network's latest `fit`, even one that was interrupted."""
        return cls(net.provenance.get("history", []))

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, key: str | int) -> Any:
        return [record[key] for record in self.records] if isinstance(key, str) else self.records[key]

    def plot(self, ax: Any = None, label: str = "validation") -> Any:
        """The log-likelihood against the step. Returns the axes."""
        return plot.learning_curve(self["step"], self["log_likelihood"], ax, label)

    def __repr__(self) -> str:
        if not self.records:
            return "History(empty)"
        text = "History({step} steps in {seconds:.0f} s, validation log-likelihood {log_likelihood:.3f} per point)"
        return text.format(**self.records[-1])
