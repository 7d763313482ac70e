"""The numbers in each recipe. The tuned ones were chosen on validation tasks."""

from collections.abc import Callable
from typing import Any

from ..tables.selection import MIN_SCALE

type Settings = dict[str, Any]


def tuned(model: str, family: str, source: str) -> Settings:
    """Sized for minutes on two cores. A network option that is not named keeps its class's default."""
    if model == PROGRAM_MODEL:
        return _PROGRAM_SLEEP if family == "program" else _PROGRAM_WAKE
    if model == "linear-np":
        return _LINEAR | _LINEAR_BY_FAMILY.get(family, {})
    settings = dict(_CURVES[model], num_particles=4 if model == "attn-np" else 8)
    if family in ("gp", "image", "predator-prey") and model in ("cnp", "np", "attn-np", "conv-np"):
        settings["points"] = "all"  # As the papers train and score these networks.
    if family == "image":
        settings |= dict(_IMAGES[model], num_particles=2 if model == "np" else 4, validations=10, validation_tasks=64)
    if family == "table":
        network = dict(_TABLE_NETWORKS[model], likelihood="student-t")
        stopping = dict(keep_best=True, validations=50, patience=25, validation_tasks=256)
        return settings | stopping | dict(network=network, steps=2500)
    for models, sources, changes in _SOURCE_OVERRIDES:
        if model in models and source in sources:
            settings |= changes | dict(network=settings.get("network", {}) | changes["network"])
    return settings


PROGRAM_MODEL = "program-np"
#: On a program's simulations. With `keep=`, `recipe` limits the steps to `MAX_KEPT_EPOCHS` and keeps the best weights.
_PROGRAM_SLEEP: Settings = dict(
    objective="sleep", steps=1200, batch_size=256, adam_rate=3e-3, muon_rate=6e-3, validations=8, validation_tasks=128
)
#: A fixed design needs no set encoder, which halves a step's cost.
FIXED_DESIGN_STEPS = 2400
#: With this many kept simulations for each value of a data set, training takes at least this many epochs: validation
#: scores were still rising after six. With half as many simulations, they were falling by then.
MIN_SIMULATIONS_PER_VALUE = 2000
MIN_KEPT_EPOCHS = 12
MAX_KEPT_EPOCHS = 40
MAX_EPOCHS_WITHOUT_STOPPING = 8
MIN_KEPT_STEPS = 150
PROGRAM_EARLY_STOPPING: Settings = dict(keep_best=True, validations=20, validation_tasks=256)
#: On observed data sets. Adam's rate is what moves a program's `pyro.param` sites, which are not standardized.
_PROGRAM_WAKE: Settings = dict(
    objective="wake", steps=600, num_particles=128, adam_rate=3e-2, muon_rate=4e-3, validations=8, validation_tasks=64
)

LINEAR_STEPS = 400
LINEAR_BATCH_SIZE = 16
LINEAR_ADAM_RATE = 1e-2
_LINEAR: Settings = dict(
    objective="exact",
    steps=LINEAR_STEPS,
    batch_size=LINEAR_BATCH_SIZE,
    adam_rate=LINEAR_ADAM_RATE,
    muon_rate=0,
    validations=4,
    validation_tasks=32,
)
#: Images and tables have estimators of their own, whose few steps each cost less than a validation.
_OWN_ESTIMATOR: Settings = dict(steps=None, adam_rate=None, validations=1)
_LINEAR_BY_FAMILY: dict[str, Settings] = {
    "image": _OWN_ESTIMATOR,
    "table": dict(_OWN_ESTIMATOR, network=dict(min_scale=MIN_SCALE)),
    "inference": dict(steps=2800, batch_size=20),
}

_CURVES: dict[str, Settings] = {
    "cnp": dict(steps=5000, batch_size=64),
    "np": dict(steps=5000, batch_size=64),
    "attn-cnp": dict(steps=8000, batch_size=64),
    "attn-np": dict(steps=6000, batch_size=64),
    "conv-cnp": dict(steps=18_000, batch_size=32),
    "conv-np": dict(steps=12_000, batch_size=8),
    "tnp": dict(steps=10_000, batch_size=64),
}

_PIXELS_POOLED = dict(encoder_layers=1, decoder_layers=3, frequencies=64, band=(4.0, 70.0), contrast=6.0)
_PIXELS_ATTENDED = dict(reach=(0.02, 0.2), band=(4.0, 60.0))
_POOLED_STEPS = dict(steps=24_000, batch_size=16, max_targets=192, muon_rate=5e-3, adam_rate=1.5e-3)
_FEW_PIXELS = dict(steps=10_000, batch_size=8, max_targets=192)
_IMAGES: dict[str, Settings] = {
    "cnp": dict(_POOLED_STEPS, network=_PIXELS_POOLED),
    "np": dict(_POOLED_STEPS, network=dict(_PIXELS_POOLED, latent_dim=128, min_latent_scale=0.03)),
    "attn-cnp": dict(_FEW_PIXELS, network=dict(_PIXELS_ATTENDED, width=32, context_layers=0)),
    "attn-np": dict(
        _FEW_PIXELS,
        network=dict(_PIXELS_ATTENDED, attention_width=32, context_layers=0, encoder_layers=1, min_latent_scale=0.03),
    ),
    "conv-cnp": dict(steps=10_000, batch_size=4),
    "conv-np": dict(network=dict(decoder_dilations=(1, 1)), steps=10_000, batch_size=4),
    "tnp": dict(_FEW_PIXELS, network=dict(_PIXELS_ATTENDED, width=32, layers=2), batch_size=4),
}

_POOLED = ("cnp", "np")
_CONV = ("conv-cnp", "conv-np")
_TUTORIAL_PERIODIC = ("gp-tutorial-periodic",)
#: Networks, the sources on which they gain from other settings, and those settings.
_SOURCE_OVERRIDES: list[tuple[tuple[str, ...], tuple[str, ...], Settings]] = [
    # Smooth curves allow a coarser grid.
    (
        ("conv-cnp",),
        ("gp-rbf", "gp-matern"),
        dict(network=dict(spacing=1 / 16, dilations=(1, 1, 2, 1, 4, 1, 2, 1, 1, 1)), steps=32_000),
    ),
    (("conv-np",), ("gp-tutorial-mixture",), dict(network=dict(global_latent=True))),
    # These curves turn within 0.04, which needs a finer grid. A dilation of 32 is then one period: dilations that
    # miss it learn far more slowly.
    (_CONV, _TUTORIAL_PERIODIC, dict(network=dict(spacing=1 / 64, dilations=(1, 2, 4, 8, 16, 32, 32, 8, 4, 2, 1)))),
    (("conv-np",), _TUTORIAL_PERIODIC, dict(network={}, batch_size=4)),
    # Curves that change fast need higher frequencies and nearer attention.
    (_POOLED, ("gp-periodic",), dict(network=dict(frequencies=32, band=(2.0, 64.0), contrast=2.0))),
    (("attn-np",), ("gp-periodic",), dict(network=dict(reach=(0.005, 0.3), band=(4.0, 128.0)))),
    (("attn-np",), ("lotka-volterra",), dict(network=dict(reach=(0.005, 0.3)))),
    # Photographs are smoother than digits and clothes, and each frequency costs three times as much in colour.
    (
        _POOLED,
        ("cifar10", "svhn", "celeba"),
        dict(network=dict(frequencies=32, band=(2.0, 30.0), contrast=10.0), max_targets=128),
    ),
]

_SMOOTH = dict(frequencies=8, band=(0.5, 8.0))
_TABLE_NETWORKS: dict[str, Settings] = {
    **{model: dict(_SMOOTH, width=64, pooled_layers=2) for model in ("cnp", "np")},
    **{model: dict(spacing=1 / 8, dilations=(1, 2, 4, 1)) for model in ("conv-cnp", "conv-np")},
    "attn-cnp": dict(_SMOOTH, reach=(0.2, 3.0), width=32, context_layers=1),
    "attn-np": dict(_SMOOTH, reach=(0.2, 3.0), attention_width=32, context_layers=1),
    "tnp": dict(_SMOOTH, reach=(0.2, 3.0), width=32, layers=2),
}


def paper(model: str, family: str, source: str) -> Settings:
    """Appendices G and H.5, with the layer counts of the authors' code."""
    image = family == "image"
    network: Settings = dict(width=128, decoder_layers=6 if image else 2, frequencies=0, min_scale=0.1)
    if model not in ("cnp", "np", "attn-cnp", "attn-np"):
        raise ValueError(f"the paper has no {model}; its recipe expects cnp, np, attn-cnp or attn-np")
    if model != "attn-cnp":
        network |= dict(encoder_layers=4 if image else 3, pooled_layers=0, gated=False)
    if model.startswith("attn"):
        network |= dict(heads=1, context_layers=0, reach=None)
    if model in ("np", "attn-np"):
        network |= dict(latent_dim=128, latent_link="exp", min_latent_scale=1e-6)
    if model == "attn-np":
        network |= dict(attention_width=128)
    common = dict(network=network, points="all", adam_rate=5e-4, muon_rate=0, schedule="constant", clip=None)
    if not image:
        return common | dict(steps=100_000, batch_size=100, num_particles=16)
    # Up to 100 epochs of the grey sets or 200 of the colour ones, stopped early.
    images = {"cifar10": 200 * 50_000, "svhn": 200 * 73_257}.get(source, 100 * 60_000)
    stopping = dict(validations=100, keep_best=True, patience=10, validation_tasks=512)
    return common | stopping | dict(steps=images // 4, batch_size=4, num_particles=8, ml_particles=16)


def tutorial(model: str, family: str, source: str) -> Settings:
    """The tutorial's floors, objectives and 5 million functions, on its ConvLNP, or our networks at its width."""
    if model in ("tnp", "linear-np"):
        raise ValueError(f"the tutorial has no {model}; its recipe expects a pooled, attentive or convolutional model")
    network: Settings = dict(width=128, min_scale=0.01)
    if not model.endswith("cnp"):
        network |= dict(min_latent_scale=0.1, latent_dim=128)
    if model == "conv-np":
        blocks = (1,) * 4
        kernel = 9 if family == "image" else 19
        network |= dict(
            global_latent=True, decoder_width=128, dilations=blocks, decoder_dilations=blocks, kernel=kernel
        )
    if not model.startswith("conv"):
        network |= dict(frequencies=0)
    if model.startswith("attn"):
        network |= dict(heads=8, context_layers=2 if family == "image" else 0, reach=None)
    if model in ("cnp", "np", "attn-np"):
        network |= dict(gated=False, pooled_layers=1, decoder_layers=4) | (
            dict(attention_width=128) if model == "attn-np" else {}
        )
    size = 16 if model == "conv-np" else 32
    optimizer = dict(
        num_particles=16, adam_rate=1e-3, muon_rate=0, schedule="tenfold", batch_size=size, steps=5_000_000 // size
    )
    return optimizer | dict(network=network, points="all", objective="ml" if model == "conv-np" else "elbo")


RECIPES: frozendict[str, Callable[[str, str, str], Settings]] = frozendict(tuned=tuned, paper=paper, tutorial=tutorial)
