"""`ProgramNP` given a context."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor

from ..batch import Array, Batch, as_mask, as_points, as_tensor
from ..checks import check_minimum
from ..nn import Observations
from ..programs.correction import MIN_ESS
from ..programs.datasets import read_datasets
from ..programs.distributions import CONTINUOUS_SITE, to_position
from .conditioned import Conditioned
from .function import Function
from .prediction import Targets
from .program_prediction import ProgramPrediction
from .scaling import ScaledBatch
lazy from .program import ProgramNP
lazy from .program_sampling import sample_positions, to_posterior


class ProgramConditioned(Conditioned):
    """Nothing is computed in advance: `draws` and `predict` each sample the posterior, as `sample_posterior` does.

    `prior` is a Gaussian approximation to the program's, on which the guides in `pyro_np.guides` build.
    """

    net: ProgramNP

    @classmethod
    def from_batch(cls, net: ProgramNP, context: Batch, one_task: bool) -> Self:  # type: ignore[override]
        net.check_shapes(context)
        scaling = net.head.scaling
        loc = scaling.shift.to(net.dtype).expand(context.num_tasks, 1, -1)
        prior = dist.Normal(loc, scaling.scale.to(net.dtype), validate_args=False).to_event(1)
        task = ScaledBatch(None, context.x_target, context.target_mask, None)  # type: ignore[arg-type]
        return cls(net, context, task, net.version(), one_task, prior=prior)

    def at(self, batch: Batch, query: bool = True) -> Self:
        if batch.x_target is self.batch.x_target and batch.y_target is self.batch.y_target:
            return self
        return replace(self, batch=self.batch.with_targets_of(batch), proposals=frozendict())

    def get_all_points(self) -> Observations:
        return self.net.to_observations(self.batch.get_all_points())

    def draws(self, n: int, seed: int = 0, x: Array | None = None, *, extrapolate: bool = False) -> dict[str, Tensor]:
        check_minimum(1, n=n)
        program = self.net.program
        if x is not None:
            self._check_predictable()
            if "f" in program.structure.reported:
                raise ValueError("a site is called 'f', which is the curve's entry; expected no x")
        datasets, _ = read_datasets(program, *self.batch.context)
        results = [sample_positions(self.net, points, n, seed, extrapolate=extrapolate) for points in datasets]
        samples = to_posterior(program, datasets, results, self.one_task).samples
        if x is not None:
            position = torch.stack([result.position for result in results], dim=1)
            samples["f"] = self.predict_at(position, n, x, None).functions()
        return samples

    def predict(
        self,
        x_target: Array,
        num_samples: int = 32,
        seed: int = 0,
        z: Array | Mapping[str, Array] | None = None,  # type: ignore[override]
        *,
        target_mask: Array | None = None,
        extrapolate: bool = False,
    ) -> ProgramPrediction:
        """The program's likelihood at `x_target`, mixed over `num_samples` corrected draws from the posterior.

        `z` is used instead if given: the site "z" of `model`, or a dict of its sites. Results have no gradient.
        """
        check_minimum(1, num_samples=num_samples)
        self._check_predictable()
        program = self.net.program
        if z is None:
            datasets, _ = read_datasets(program, *self.batch.context)
            count = max(num_samples, MIN_ESS)
            position = torch.stack([sample_positions(self.net, points, count, seed).position for points in datasets], 1)
        else:
            position = self._read_position(z)
            num_samples = len(position)
        return self.predict_at(position, num_samples, x_target, target_mask)

    def predict_at(self, position: Tensor, num_samples: int, x: Array, mask: Array | None) -> ProgramPrediction:
        """`predict` from given posterior draws `[count, tasks, size]`."""
        context = self.batch.context
        x = as_points("x_target", x, self.one_task).detach().to(context.x.device)
        batch = Batch(context.x, context.y, x, None, context.mask, as_mask("target_mask", mask, self.one_task))
        targets = Targets(batch.target_mask, self.net.y_dim, self.one_task)
        net = self.net
        return ProgramPrediction(net.program, net.likelihood, context, batch.x_target, targets, position, num_samples)

    def function(self, name: str, x_range: Any = None, *, extrapolate: bool = False) -> Function:
        raise ValueError("a ProgramNP's functions are its program's; expected a call of the program in its place")

    def _check_predictable(self) -> None:
        program = self.net.program
        program.check_density("predict")
        if not program.structure.terms_per_point:
            raise ValueError(
                f"the points of {program.name} are dependent given its latents; predict expects a site 'y' that "
                "factorizes over points"
            )

    def _read_position(self, z: Array | Mapping[str, Array]) -> Tensor:
        structure = self.net.program.structure
        sites = z if isinstance(z, Mapping) else {CONTINUOUS_SITE: z}
        sites = {name: as_tensor(name, values).detach() for name, values in sites.items()}
        expected_shape = (self.batch.num_tasks, 1, structure.continuous_size)
        has_all_sites = len(sites.keys() - {"y"}) == len(structure.discrete) + bool(structure.continuous_size)
        if not has_all_sites or (CONTINUOUS_SITE in sites and sites[CONTINUOUS_SITE].shape[-3:] != expected_shape):
            raise ValueError(
                f"z holds {list(sites)}; expected the model's latent sites, with 'z' {('samples', *expected_shape)}"
            )
        position = to_position(structure, sites, expected_shape[:2])
        return position.reshape(-1, *position.shape[-2:])
