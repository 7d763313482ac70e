"""Every acquisition function of the installed BoTorch, with a `Surrogate` as its model."""

import importlib
import inspect
import pkgutil
import warnings

import botorch.acquisition
import pytest
import torch
from botorch.acquisition import AcquisitionFunction, LogExpectedImprovement, PosteriorMean
from botorch.acquisition.objective import IdentityMCObjective
from botorch.acquisition.penalized import L2Penalty
from botorch.exceptions import UnsupportedError
from botorch.models import ModelList
from botorch.optim import optimize_acqf
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning

from pyro_np.contrib.botorch import Surrogate
from tests.support import make_network

#: BoTorch recommends the logarithmic forms, and reports jitter and restarts, by warnings.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::botorch.exceptions.BotorchWarning")

X = torch.tensor([[0.1, 0.8], [0.4, 0.3], [0.9, 0.6], [0.6, 0.1]], dtype=torch.float64)
Y = torch.tensor([[0.3, -0.1], [-0.2, 0.4], [0.1, 0.2], [-0.4, -0.3]], dtype=torch.float64)
BOUNDS = torch.tensor([[0.0, 0.0], [1.0, 1.0]], dtype=torch.float64)
REFERENCE_POINT = torch.full((2,), -1.0, dtype=torch.float64)

#: Those that require one of BoTorch's own classes of Gaussian process, with the error that BoTorch raises.
UNSUPPORTED = frozendict(
    AnalyticExpectedUtilityOfBestOption=AttributeError,
    LogNoisyExpectedImprovement=UnsupportedError,
    NoisyExpectedImprovement=UnsupportedError,
    PathwiseThompsonSampling=NotImplementedError,
    qBayesianActiveLearningByDisagreement=RuntimeError,
)
#: Beside those in `botorch.acquisition.multi_objective`.
NEEDS_TWO_OUTPUTS = ("ConstrainedExpectedImprovement", "ProbabilityOfFeasibility", "MultiOutputPosteriorMean")
#: The size of a q-batch, for those that compare pairs.
BATCH_SIZES = frozendict(
    PairwiseBayesianActiveLearningByDisagreement=2,
    PairwiseMCPosteriorVariance=2,
    qExpectedUtilityOfBestOption=2,
)


def find_acquisition_classes():
    classes = set()
    for module_info in pkgutil.walk_packages(botorch.acquisition.__path__, "botorch.acquisition."):
        with warnings.catch_warnings(action="ignore"):
            module = importlib.import_module(module_info.name)
        members = [value for _, value in inspect.getmembers(module, inspect.isclass)]
        classes |= {cls for cls in members if issubclass(cls, AcquisitionFunction) and not inspect.isabstract(cls)}
    return {cls.__name__: cls for cls in classes}


CLASSES = find_acquisition_classes()


@pytest.fixture(autouse=True)
def skip_kernel_compilation(monkeypatch):
    """qLogEHVI would compile an optional C++ kernel on first use, which takes minutes."""
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._load_attempted", True)


def make_surrogate(outputs):
    return Surrogate(make_network("linear-np", 2, len(outputs)), X, Y[:, outputs])


def build_acquisition(cls):
    """Give each required parameter a value by its name."""
    has_two_outputs = "multi_objective" in cls.__module__ or cls.__name__.endswith(NEEDS_TWO_OUTPUTS)
    model = make_surrogate([0, 1] if has_two_outputs else [0])
    base = None if has_two_outputs else LogExpectedImprovement(model, 0.3)
    partitioning = FastNondominatedPartitioning(REFERENCE_POINT, Y)
    optimal_inputs = 1 - X[:2]
    arguments = {
        **dict.fromkeys(("model", "pref_model"), model),
        **dict.fromkeys(("X_baseline", "X_observed"), X),
        **dict.fromkeys(("candidate_set", "mc_points"), 1 - X),
        **dict.fromkeys(("acq_function", "raw_acqf", "base_value_function"), base),
        "acqfs": [base, base],
        "batch_sizes": [1],
        "best_f": 0.3,
        "beta": 2.0,
        "columns": [0],
        "constraints": [lambda samples: samples[..., 1]] if cls.__name__.startswith("q") else {1: (None, 0.5)},
        "d": 2,
        "hypercell_bounds": partitioning.get_hypercell_bounds()[None].clamp(max=1e10),
        "objective": IdentityMCObjective(),
        "objective_index": 0,
        "optimal_inputs": optimal_inputs,
        "optimal_outputs": Y[:2, :1] + 1,
        "pareto_fronts": Y[None, :2] + 0.5,
        "pareto_sets": optimal_inputs[None],
        "partitioning": partitioning,
        "penalty_func": L2Penalty(X[0]),
        "prior_module": torch.nn.Sequential(torch.nn.Linear(2, 1).double(), torch.nn.Softplus(), torch.nn.Flatten(-2)),
        "project": lambda x: x,
        "proximal_weights": BOUNDS[1],
        "ref_point": REFERENCE_POINT if "Knowledge" in cls.__name__ else REFERENCE_POINT.tolist(),
        "regularization_parameter": 0.1,
        "target_fidelities": {1: 1.0},
        "values": [0.5],
        "weights": BOUNDS[1, :1],
    }
    parameters = inspect.signature(cls).parameters
    required = [name for name, p in parameters.items() if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    options = {name: arguments[name] for name in required}
    if "num_fantasies" in parameters:
        options["num_fantasies"] = [2] if "batch_sizes" in parameters else 2
    if "Hypervolume" in cls.__name__ and "Knowledge" in cls.__name__:  # BoTorch requires a `ModelList`.
        options |= {"model": ModelList(make_surrogate([0]), make_surrogate([1])), "num_pareto": 2}
    if "max_ep_iterations" in parameters:
        options["max_ep_iterations"] = 2
    if cls.__name__ == "ProximalAcquisitionFunction":  # It multiplies the values, so they must be positive.
        options["beta"] = 1.0
    return cls(**options)


def sample_candidates(name, function):
    q = BATCH_SIZES.get(name, 1)
    if hasattr(function, "get_augmented_q_batch_size"):
        q = function.get_augmented_q_batch_size(q)
    return torch.rand(3, q, 1 if name == "FixedFeatureAcquisitionFunction" else 2, dtype=torch.float64)


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - UNSUPPORTED.keys()))
def test_acquisition_function_has_values_and_gradients(name):
    function = build_acquisition(CLASSES[name])
    candidates = sample_candidates(name, function).requires_grad_()
    values = function(candidates)
    (gradient,) = torch.autograd.grad(values.sum(), candidates)
    assert len(values) == len(candidates)
    assert values.isfinite().all()
    assert gradient.isfinite().all()
    assert gradient.any()


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_acquisition_function_that_needs_a_gp_raises(name):
    with pytest.raises(UNSUPPORTED[name]):
        build_acquisition(CLASSES[name])(X[:, None])


def test_gibbon_takes_pending_points():
    function = CLASSES["qLowerBoundMaxValueEntropy"](make_surrogate([0]), 1 - X, X_pending=X[:1] + 0.1)
    assert function(1 - X[:, None]).isfinite().all()


def test_optimizer_finds_the_maximum_of_the_posterior_mean():
    function = PosteriorMean(make_surrogate([0]))
    _, value = optimize_acqf(function, BOUNDS, q=1, num_restarts=4, raw_samples=64)
    assert value >= function(torch.rand(256, 1, 2, dtype=torch.float64)).max()
