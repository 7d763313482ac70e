"""Importance sampling with one weight per particle and task."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from pyro.infer import Importance
from torch import Tensor

from ..checks import check_minimum
from ..resampling import resample_multinomial
from .equations import effective_sample_size, log_mean_weight, normalize_weights
from .pareto import pareto_k, pareto_threshold
from .program import BoundProgram, Particles, Values, isolate_inference, join


class TaskImportance(Importance):
    """Importance sampling for any Pyro model whose sites lie in a plate named "tasks".

    Pyro's `Importance` gives one weight to a whole batch. Here, after `run`, `log_weights` is
    `[particles, tasks]`. With `guide=None` the prior proposes.

    Particles are run in chunks. `on_chunk` is shown each chunk's `Particles`; with `keep_latents=False`
    only their weights are kept, and `resample` is refused.

    >>> pnp.TaskImportance(pnp.NP(1, 1).model, None, 32).run(pnp.data.GPTasks().batch(4)).log_weights.shape
    torch.Size([32, 4])
    """

    log_weights: Any

    def __init__(
        self,
        model: Callable,
        guide: Callable | None = None,
        num_samples: int = 32,
        *,
        keep_latents: bool = True,
        on_chunk: Callable[[Particles], None] | None = None,
    ) -> None:
        check_minimum(1, num_samples=num_samples)
        super().__init__(model, guide, num_samples)
        self.guide = guide
        self.keep_latents = keep_latents
        self.on_chunk = on_chunk
        self._latents: Values = {}

    def run(self, *args: Any, **kwargs: Any) -> TaskImportance:
        """Weigh `num_samples` particles for each task of the model's arguments."""
        log_weights = []
        latents = []
        with isolate_inference():
            self._program = BoundProgram(self.model, self.guide, args, kwargs)
            for chunk in self._program.chunks(self.num_samples if self._program.layout.has_latents else 1):
                log_weights.append(chunk.compute_log_densities(prior=False).log_weights)
                latents.append(chunk.latents if self.keep_latents else {})
                if self.on_chunk is not None:
                    self.on_chunk(chunk)
        self.log_weights = torch.cat(log_weights).expand(self.num_samples, -1)
        self._latents = join(latents)
        return self

    def get_log_normalizer(self) -> Tensor:
        """Each task's estimated log evidence, Eq. 39: `[tasks]`. In expectation it is a lower bound."""
        return log_mean_weight(self._get_log_weights())

    def get_normalized_weights(self, log_scale: bool = False) -> Tensor:
        """`[particles, tasks]`, summing to one for each task."""
        return self._get_log_weights().log_softmax(0) if log_scale else normalize_weights(self._get_log_weights())

    def get_ESS(self) -> Tensor:
        """Each task's effective sample size: `[tasks]`."""
        return effective_sample_size(self._get_log_weights())

    def get_pareto_k(self) -> Tensor:
        """The shape of the tail of each task's weights: `[tasks]`. Distrust it above `pareto_threshold`."""
        return pareto_k(self._get_log_weights())

    @property
    def pareto_threshold(self) -> float:
        """The largest Pareto k at which this many particles give a reliable estimate."""
        return pareto_threshold(self.num_samples)

    def resample(self, n: int = 1) -> Values:
        """Posterior draws, each task by its own weights: site name -> `[n, ...]`, as `Predictive` takes them."""
        check_minimum(1, n=n)
        weights = self.get_normalized_weights()
        if not self.keep_latents:
            raise ValueError("the latents were not kept; resample expects keep_latents=True")
        if not weights.isfinite().all():
            raise ValueError("a task has no particle of finite weight; expected at least one to resample")
        return self._program.select(self._latents, resample_multinomial(weights.T, n).T)

    def _get_log_weights(self) -> Tensor:
        if not isinstance(self.log_weights, Tensor):
            raise ValueError("there are no weights yet; call run(batch) first")
        return self.log_weights

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("this method gives one weight to all tasks; use resample(n) for posterior draws")

    __call__ = marginal = information_criterion = _traces = _refuse
