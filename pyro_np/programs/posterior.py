"""What `ProgramNP.sample_posterior` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy import arviz

#: `repr` lists at most this many entries.
MAX_SHOWN_ENTRIES = 20


@dataclass(frozen=True, repr=False)
class Posterior:
    """Equally weighted draws of a program's sites given a data set. For a batch, each number is a tensor `[tasks]`."""

    #: Site name -> `[num_samples, ...]`, or `[num_samples, tasks, ...]`, in the site's own support.
    samples: dict[str, Tensor]
    #: "importance" or "smc" if the draws were corrected by the program's density, and "amortized" if not.
    method: str
    #: log p(y | x), for comparing programs. None for amortized draws, like the next two.
    log_evidence: Any = None
    #: The effective sample size and Pareto k of the proposal's importance weights, whatever the method.
    ess: Any = None
    pareto_k: Any = None

    @classmethod
    def stack(cls, posteriors: Sequence[Posterior]) -> Posterior:
        """The tasks of a batch. Its method is "smc" if that of any task is."""
        first = posteriors[0]
        samples = {name: torch.stack([each.samples[name] for each in posteriors], dim=1) for name in first.samples}
        if first.log_evidence is None:
            return cls(samples, first.method)
        method = "smc" if any(each.method == "smc" for each in posteriors) else first.method
        numbers = [(each.log_evidence, each.ess, each.pareto_k) for each in posteriors]
        return cls(samples, method, *torch.tensor(numbers, dtype=torch.float64).T)

    def get_entries(self) -> dict[str, Tensor]:
        """The draws `[num_samples]` of each scalar entry, under names such as "weights[1]"."""
        entries = {}
        for name, values in self.samples.items():
            for index in np.ndindex(*values.shape[1:]):
                entries[f"{name}{list(index) or ''}"] = values[:, *index]
        return entries

    def to_arviz(self) -> Any:
        """The draws as one chain of ArviZ's posterior group. It needs the package arviz."""
        return arviz.from_dict({"posterior": {name: values[None].numpy() for name, values in self.samples.items()}})

    def __repr__(self) -> str:
        entries = self.get_entries()
        header = f"Posterior({len(next(iter(self.samples.values())))} draws, method {self.method!r}"
        if isinstance(self.log_evidence, float):
            header += f", log evidence {self.log_evidence:.2f}"
        lines = [header + ")"]
        for name, values in list(entries.items())[:MAX_SHOWN_ENTRIES]:
            values = values[~values.isnan()].double()
            if len(values) > 1:
                lines.append(f"  {name}: {values.mean():.4g} +- {values.std():.2g}")
        return "\n".join(lines)
