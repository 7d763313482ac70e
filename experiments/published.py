"""Published scores, by test data and then by model."""

Scores = dict[str, dict[str, float]]


def _make_scores(models: tuple[str, ...], columns: dict[str, tuple[float, ...]]) -> Scores:
    return {data: dict(zip(models, scores, strict=True)) for data, scores in columns.items()}


# "Bridge the Inference Gaps of Neural Processes via Expectation Maximization": joint, all points, per point.
_POOLED = ("SI-NP", "ML-NP", "NP", "CNP")
_ATTENTIVE = ("SI-ANP", "ML-ANP", "ANP")
_LATENT_SIZES = ("latent 32", "latent 64", "latent 128", "latent 256")
TABLE_1 = _make_scores(
    _POOLED,
    {
        "gp-rbf": (0.493, 0.439, -0.183, 0.463),
        "gp-matern": (0.305, 0.303, -0.225, 0.295),
        "gp-periodic": (-0.532, -0.547, -0.611, -0.533),
    },
)
TABLE_2 = _make_scores(
    _POOLED,
    {
        "mnist": (1.02, 0.99, 0.73, 0.99),
        "fashion-mnist": (0.94, 0.89, 0.73, 0.90),
        "cifar10": (2.60, 2.41, 2.03, 2.53),
        "svhn": (3.50, 3.43, 3.07, 3.48),
    },
)
TABLE_2_CONTEXT = _make_scores(
    _POOLED,
    {
        "mnist": (1.09, 1.06, 0.81, 1.05),
        "fashion-mnist": (0.98, 0.94, 0.83, 0.95),
        "cifar10": (2.75, 2.60, 2.35, 2.71),
        "svhn": (3.57, 3.51, 3.19, 3.57),
    },
)
TABLE_6 = _make_scores(_LATENT_SIZES, {"fashion-mnist": (0.95, 0.93, 0.94, 0.93)})
TABLE_6_CONTEXT = _make_scores(_LATENT_SIZES, {"fashion-mnist": (0.98, 0.98, 0.98, 0.98)})
TABLE_8 = _make_scores(
    _ATTENTIVE,
    {"gp-rbf": (1.071, 1.062, 1.06), "gp-matern": (0.995, 0.985, 0.98), "gp-periodic": (0.56, 0.574, -1.346)},
)
TABLE_9 = _make_scores(
    _ATTENTIVE,
    {
        "mnist": (1.212, 1.216, 1.173),
        "fashion-mnist": (1.174, 1.172, 1.101),
        "cifar10": (3.710, 3.545, 3.605),
        "svhn": (4.040, 4.017, 4.011),
    },
)
TABLES_7_AND_10 = _make_scores(
    _POOLED + _ATTENTIVE,
    {
        "lotka-volterra": (-0.240, -1.381, -0.457, -0.273, 2.203, 2.203, 2.211),
        "hare-lynx": (-2.934, -2.969, -3.275, -3.012, -2.822, -3.624, -3.174),
    },
)

# "The Neural Process Family": joint, summed over all points.
TUTORIAL = _make_scores(
    ("LNP, ELBO", "AttnLNP, ELBO", "ConvLNP, ML", "ConvCNP"),
    {
        "gp-tutorial-rbf": (-37.2, 153.6, 224.6, 175.1),
        "gp-tutorial-periodic": (-122.7, -44.9, 240.3, 193.0),
        "gp-tutorial-noisy-matern": (-105.9, -89.8, -85.9, -83.7),
        "mnist": (2687, 2508, 2919, 2628),
        "zsmm": (112, -6000, 3890, 1253),
    },
)

#: The log density of a held-out point on RBF tasks for "Flow Matching Neural Processes", both known second-hand: in a
#: public rerun of its code, and in one of its ablations.
FLOWNP_RERUN = 1.72
FLOWNP_ABLATION = 1.73
