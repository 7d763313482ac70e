"""The part of a step that reads a batch's values. It runs on the host, before the batch goes to the device."""

import copy
from dataclasses import replace

from pyro.infer import Trace_ELBO, TraceMeanField_ELBO
from torch import nn

from ...batch import Batch
from ...guides import GUIDES
from ...infer import MLNP, SINP
from ...infer.elbo import PathwiseELBO
from ...likelihoods import Normal
from ...models import CNP, NP, TNP, AttnCNP, AttnNP, ConvCNP, ConvNP, NeuralProcess, ProgramNP
from ...models.convolutional import Convolutional
from ...models.overrides import is_overridden
from ...nn import is_hooked
from .step import StepProgram

_TRACEABLE_NETWORKS = (CNP, NP, AttnCNP, AttnNP, TNP, ConvCNP, ConvNP)
_PYRO_ELBOS = (Trace_ELBO, TraceMeanField_ELBO)


class BatchValidator:
    """Makes the checks that `skip_validation` turns off, and finds the shape of a convolutional network's grid."""

    def __init__(self, net: NeuralProcess) -> None:
        self.net = net
        self._host_scaling = copy.deepcopy(net.scaling).cpu()

    def validate(self, batch: Batch) -> tuple[int, ...]:
        """Raise what the network would raise for `batch`. Returns the grid's shape, or `()` if there is no grid."""
        net = self.net
        net.check_shapes(batch)
        if isinstance(net, ProgramNP):
            net.check_design_order(batch.get_all_points())
        elif type(net.likelihood) is not Normal:  # Which takes any value.
            for points in batch.context, batch.targets:
                net.likelihood.check(points.y.where(points.observed, net.likelihood.placeholder))
        if not isinstance(net, Convolutional) or is_overridden(net, "build_grid"):
            return ()
        batch = batch.to("cpu")
        context = self._host_scaling(batch.context, net.dtype)
        x_target = self._host_scaling.inputs(batch.x_target, batch.target_mask, net.dtype)
        grid = net.build_grid(context, x_target, batch.target_mask)
        if grid.exact:  # A stencil checks that the points lie on cells.
            grid.build_stencil(context.x, context.mask)
            grid.build_stencil(x_target, batch.target_mask)
        return grid.pad(-net.margin).shape


def replace_pyro_elbo(program: StepProgram) -> StepProgram:
    """The same program, with `PathwiseELBO` in place of an ELBO of Pyro's that it equals."""
    objective = program.objective
    if type(objective) not in _PYRO_ELBOS:
        return program
    analytic_kl = isinstance(objective, TraceMeanField_ELBO)
    return replace(program, objective=PathwiseELBO(objective.num_particles, analytic_kl))


def is_built_in(program: StepProgram) -> bool:
    """Whether the network, guide and objective are pyro_np's own and unmodified, so that all they read is known."""
    net = program.net
    guide = program.guide
    if type(net) not in _TRACEABLE_NETWORKS or type(program.objective) not in (MLNP, SINP, *_PYRO_ELBOS):
        return False
    if guide is None or guide == net.guide:
        return _is_unmodified(net)
    return isinstance(guide, nn.Module) and type(guide) in GUIDES.values() and all(map(_is_unmodified, (net, guide)))


def _is_unmodified(root: nn.Module) -> bool:
    """No hook, no submodule of a user's class, and no method that is replaced on an instance."""
    for module in root.modules():
        module_class = type(module)
        if not module_class.__module__.startswith(("pyro_np.", "torch.nn.modules.")):
            return False
        if any(callable(getattr(module_class, name, None)) for name in vars(module)):
            return False
    return not is_hooked(root)
