"""Selection and validation of the sample sites that enter per-task importance weights."""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
from pyro.poutine import Trace
from pyro.poutine.guide import GuideMessenger
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample

type Site = dict[str, Any]


def get_random_sites(trace: Trace) -> dict[str, Site]:
    """A trace's sample sites, excluding plates' subsample sites and `pyro.deterministic` sites."""
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample" and not site_is_subsample(site) and not site["infer"].get("_deterministic")
    }


def remove_scale[F: Callable | None](function: F) -> F:
    """Wrap a model or guide so that `poutine.scale` has no effect: a weight on a term of the loss is not a density."""
    if function is None or isinstance(function, GuideMessenger):
        return function
    return _Unscale()(function)


class _Unscale(Messenger):
    def _pyro_sample(self, msg: Site) -> None:
        msg["scale"] = 1.0


def is_delta(site: Site) -> bool:
    """Whether the site's distribution is a `Delta`, under any wrappers such as `.to_event()`."""
    distribution = site["fn"]
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return isinstance(distribution, dist.Delta)


def get_task_plate(site: Site) -> CondIndepStackFrame:
    """The frame of the vectorized plate "tasks" that encloses `site`."""
    for frame in site["cond_indep_stack"]:
        if frame.name == "tasks" and frame.vectorized:
            return frame
    raise ValueError(
        f"site {site['name']!r} lies outside `with pyro.plate('tasks', ...)`, so its density cannot be split "
        "between tasks; expected every sample site inside it (among autoguides, AutoNormal keeps to plates)"
    )


def check_site(site: Site, particles_dim: int | None = None) -> None:
    """Raise unless the site is in the task plate, unscaled and not subsampled, with a plate for each batch axis."""
    name = site["name"]
    get_task_plate(site)
    for frame in site["cond_indep_stack"]:
        if frame.full_size not in (None, frame.size):
            raise ValueError(f"plate {frame.name!r} is subsampled, which biases the weights; expected all of it")
    is_unscaled = isinstance(site["scale"], int | float) and site["scale"] == 1
    if not is_unscaled:
        raise ValueError(f"site {name!r} is scaled, which tempers the weights; scale the final loss instead")
    plate_dims = {frame.dim for frame in site["cond_indep_stack"]} | {particles_dim}
    num_batch_dims = site["value"].dim() - len(site["fn"].event_shape)
    for shape in (site["fn"].batch_shape, site["value"].shape[:num_batch_dims]):
        if any(shape[dim] > 1 and dim not in plate_dims for dim in range(-len(shape), 0)):
            raise ValueError(
                f"site {name!r} has batch shape {tuple(shape)}, with an axis in no plate; expected size 1 there. "
                "A latent vector per task is [tasks, 1, size] with .to_event(1)"
            )


def check_guide(model_sites: dict[str, Site], guide_sites: dict[str, Site]) -> None:
    """Raise unless the guide has a density over latents of the model, with the model's event shapes.

    Autoguides sample an auxiliary site and map it to the latents through `Delta` sites, which carry the log Jacobian.
    Either kind of site without the other leaves the density undefined.
    """
    auxiliary = [name for name, site in guide_sites.items() if site["infer"].get("is_auxiliary")]
    deltas = [name for name, site in guide_sites.items() if is_delta(site)]
    if deltas and not auxiliary:
        raise ValueError(f"the guide is a point mass at {deltas[0]!r}; importance weights expect a density")
    if auxiliary and not deltas:
        raise ValueError(
            f"the guide's density of the latents is unknown, since {auxiliary[0]!r} is not integrated out; "
            "expected auxiliary sites only with a Delta that maps them to a latent"
        )
    latents = [name for name, site in model_sites.items() if not site["is_observed"]]
    for name, site in guide_sites.items():
        if site["is_observed"] or (name not in auxiliary and name not in latents):
            raise ValueError(f"the guide has site {name!r}; expected only the model's latents {latents}, unobserved")
        if name in latents and site["fn"].event_shape != model_sites[name]["fn"].event_shape:
            raise ValueError(
                f"the guide gives {name!r} event shape {tuple(site['fn'].event_shape)}; "
                f"expected the model's {tuple(model_sites[name]['fn'].event_shape)}"
            )
