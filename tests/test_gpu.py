"""Results on a GPU match those on the CPU. Skipped without a GPU."""

import copy
import json
import signal
import subprocess
import sys

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import pyro_np as pnp
from experiments import records
from experiments.__main__ import main as run_experiment
from pyro_np.cli import main
from pyro_np.data.gp_device import draw_training_batches
from pyro_np.guides import GUIDES
from pyro_np.seeding import use_seed
from pyro_np.training.estimators import GradientSteps
from tests.support import (
    LATENT_MODELS,
    OBJECTIVES,
    SMALL_CONFIGS,
    assert_mean,
    compute_loss,
    fit_briefly,
    flatten_gradient,
    flatten_parameters,
    make_network,
    make_panel,
    make_random_batch,
    predict_batch,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = torch.device("cuda")
TASKS = pnp.data.GPTasks()


def make_network_pair(name, *dims, **options):
    """Return one network on the CPU and on the GPU, in float64 so that no convolution is rounded to TF32."""
    net = make_network(name, *dims, **options).double()
    return net, copy.deepcopy(net).to(GPU)


def make_binary_batch():
    """Return a batch with y in {0, 1}, which is in the support of every likelihood."""
    x = torch.randn(2, 3, 4, 1)
    y = torch.randint(2, (2, 3, 4, 1))
    return pnp.Batch(x[0], y[0], x[1], y[1])


def assert_matches(gpu_result, cpu_result, tolerance=1e-5):
    assert_close(gpu_result, cpu_result, atol=tolerance, rtol=tolerance, check_device=False, equal_nan=True)


@pytest.mark.parametrize("x_dim", [1, 2])
@pytest.mark.parametrize("name", SMALL_CONFIGS)
def test_seeded_prediction_matches_cpu(name, x_dim):
    batch = make_random_batch(x_dim, 2)

    def compute_statistics(net):
        prediction = predict_batch(net, batch)
        return prediction.mean, prediction.stddev, prediction.quantile([0.1, 0.9]), prediction.log_prob(batch.y_target)

    cpu_net, gpu_net = make_network_pair(name, x_dim, 2)
    assert_matches(compute_statistics(gpu_net), compute_statistics(cpu_net))
    assert predict_batch(gpu_net, batch).sample(2).shape == (2, *batch.y_target.shape)


@pytest.mark.parametrize("x_dim", [1, 2])
@pytest.mark.parametrize("num_context", [0, 5])
@pytest.mark.parametrize("name", SMALL_CONFIGS)
def test_float32_gradient_matches_cpu(name, num_context, x_dim):
    cpu_net, gpu_net = make_network_pair(name, x_dim, 2)
    batch = make_random_batch(x_dim, 2, num_context=num_context)
    z = cpu_net.prior(batch).sample() if name in LATENT_MODELS else None

    def compute_gradient(net):
        if name == "linear-np":
            log_density = -pnp.Exact(None, shifted=False).differentiable_loss(net.model, None, batch)
        else:
            conditioned = net.prepare(batch)
            log_density = conditioned.likelihood(z).log_prob(conditioned.y_target).sum()
        if z is not None:
            log_density = log_density + net.prior(batch).log_prob(z.to(log_density)).sum()
        return flatten_gradient(log_density, net.parameters()).double().cpu()

    expected = compute_gradient(cpu_net)
    assert (compute_gradient(gpu_net.float()) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("objective_name", OBJECTIVES)
def test_loss_is_reproducible_and_its_mean_matches_cpu(objective_name):
    cpu_net, gpu_net = make_network_pair("np")
    batch = make_random_batch()
    objective = OBJECTIVES[objective_name]()

    def sample_loss(net, seed):
        with use_seed(seed, GPU):
            return compute_loss(objective, net, batch).detach().cpu()

    assert sample_loss(gpu_net, 0) == sample_loss(gpu_net, 0)
    assert_mean([sample_loss(gpu_net, seed) - sample_loss(cpu_net, seed) for seed in range(30)], 0)


@pytest.mark.parametrize("name", ["cnp", "attn-cnp", "conv-cnp", "tnp"])
def test_conditional_network_training_and_scores_match_cpu(name):
    def train_and_evaluate(net):
        fit_briefly(net, TASKS)
        report = pnp.evaluate(net, TASKS, autoregressive=True, num_batches=2, batch_size=2)
        scores = {measure: estimate["value"] for measure, estimate in report.to_dict()["measures"].items()}
        return flatten_parameters(net), scores

    cpu_net, gpu_net = make_network_pair(name)
    assert_matches(train_and_evaluate(gpu_net), train_and_evaluate(cpu_net), 1e-4)


@pytest.mark.parametrize("objective", ["elbo", "ml", "si"])
@pytest.mark.parametrize("guide_name", [None, *GUIDES])
@pytest.mark.parametrize("name", LATENT_MODELS)
def test_latent_network_trains_and_preserves_the_rng_state(name, guide_name, objective):
    net = make_network(name).to(GPU)
    guide = GUIDES[guide_name](net) if guide_name else None
    initial_parameters = flatten_parameters(net)
    rng_state = torch.cuda.get_rng_state()
    history = fit_briefly(net, TASKS, objective, guide)
    report = pnp.evaluate(net, TASKS, guide, num_batches=2, batch_size=2)
    assert history[-1]["skipped"] == 0
    assert np.isfinite(report["joint/all"].value)
    assert not torch.equal(flatten_parameters(net), initial_parameters)
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)


@pytest.mark.parametrize("name", LATENT_MODELS)
def test_annealed_evidence_matches_cpu(name):
    cpu_net, gpu_net = make_network_pair(name)
    batch = make_random_batch(num_tasks=1, num_targets=2, ragged=False)
    log_evidence = pnp.TaskImportance(cpu_net.model, None, 20_000).run(batch).get_log_normalizer()
    log_weights = pnp.AnnealedImportance(gpu_net.model, 256, 5, 2).run(batch).log_weights.cpu()
    assert_mean((log_weights - log_evidence).exp(), 1)


def test_inference_gaps_are_finite():
    _, gpu_net = make_network_pair("np")
    assert all(gap.isfinite().all() for gap in pnp.inference_gaps(gpu_net, make_random_batch(), steps=3))


@pytest.mark.parametrize("likelihood", pnp.likelihoods.LIKELIHOODS)
def test_likelihood_score_matches_cpu(likelihood):
    batch = make_binary_batch()
    cpu_net, gpu_net = make_network_pair("cnp", likelihood=likelihood)
    assert_matches(pnp.evaluate(gpu_net, batch)["joint/all"].value, pnp.evaluate(cpu_net, batch)["joint/all"].value)


@pytest.mark.parametrize("likelihood", ["student-t", "poisson", "bernoulli"])
def test_laplace_approximation_score_matches_cpu(likelihood):
    batch = make_binary_batch()
    cpu_net, gpu_net = make_network_pair("linear-np", likelihood=likelihood)
    expected = pnp.evaluate(cpu_net, batch)["joint/held_out"].value
    assert_matches(pnp.evaluate(gpu_net, batch)["joint/held_out"].value, expected, 1e-3)


@pytest.mark.parametrize("objective_name", ["exact", "elbo", "ml", "si"])
@pytest.mark.parametrize("data", ["curves", "periodic", "images"])
def test_linear_network_trains_and_its_score_matches_cpu(data, objective_name):
    images = pnp.data.ImageTasks(torch.randint(256, (64, 4, 4), dtype=torch.uint8))
    tasks = {"curves": TASKS, "periodic": pnp.data.GPTasks("periodic"), "images": images}[data]
    net = pnp.LinearNP(2, 1) if tasks is images else make_network("linear-np")
    rng_state = torch.cuda.get_rng_state()
    objective = pnp.recipe(model=net).build_objective(objective_name)
    assert fit_briefly(net.to(GPU), tasks, objective)[-1]["skipped"] == 0
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)

    batch = tasks.batch(3)
    gpu_score = pnp.evaluate(net, batch)["joint/held_out"].value
    assert_matches(gpu_score, pnp.evaluate(net.cpu(), batch)["joint/held_out"].value, 1e-3)


def test_long_context_prediction_matches_cpu():
    x = torch.linspace(-2, 2, 9000)
    cpu_net, gpu_net = make_network_pair("linear-np", nodes=64)
    assert_matches(gpu_net.predict(x, x.sin(), x[::900]).mean, cpu_net.predict(x, x.sin(), x[::900]).mean)


def test_amortized_simulator_posterior_matches_cpu():
    def line(x):
        slope = pyro.sample("slope", dist.Gamma(2.0, 2.0))
        return pyro.sample("y", dist.Normal(slope * x[:, 0], 0.5).to_event(1))

    tasks = pnp.data.ProgramTasks(line, infer=["slope"])
    net = make_network("linear-np").to(GPU)
    fit_briefly(net, tasks, "exact")
    x, y, _ = tasks.simulate(1, 0, "test", 10)
    assert tasks.importance(net, x[0], y[0]).get_ESS() > 1
    assert 0 < tasks.calibration(net, 20).coverage()["slope"] <= 1

    def sample_log_slope(device):
        return net.to(device).condition(x[0], y[0]).draws(2000, extrapolate=True)["slope"].cpu().log()

    assert_mean((sample_log_slope(GPU) - sample_log_slope("cpu")).flatten(), 0)


@pytest.mark.parametrize("name", [*LATENT_MODELS, "linear-np"])
def test_function_runs_under_nuts_and_matches_cpu(name):
    cpu_net, gpu_net = make_network_pair(name)
    x = torch.linspace(-1, 1, 5, dtype=torch.float64)[:, None]

    def program(net):
        f = net.function("f", (-1, 1))(x.to(net.device))[..., 0]
        pyro.sample("y", dist.Normal(f, 1).to_event(1), obs=torch.zeros(5).to(f))
        return f

    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(program, max_tree_depth=2), 2, 2, disable_progbar=True)
    mcmc.run(gpu_net)
    gpu_sample = {site: values[-1] for site, values in mcmc.get_samples().items()}
    cpu_sample = {site: value.cpu() for site, value in gpu_sample.items()}
    assert_matches(pyro.condition(program, gpu_sample)(gpu_net), pyro.condition(program, cpu_sample)(cpu_net))


@pytest.mark.parametrize("name", ["np", "linear-np"])
def test_gpu_works_as_the_default_device(name):
    with torch.device(GPU):
        net = make_network(name)
        fit_briefly(net, TASKS)
        assert net.device.type == "cuda"
        assert np.isfinite(pnp.evaluate(net, TASKS, num_batches=2, batch_size=2)["joint/all"].value)


@pytest.mark.parametrize("name", ["attn-cnp", "attn-np", "tnp"])
def test_attention_uses_only_the_fused_kernel(name):
    net = pnp.models.MODELS[name](1, 1).to(GPU)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert fit_briefly(net, TASKS)[-1]["skipped"] == 0


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_svi_step_updates_the_parameters(objective):
    net = make_network().to(GPU)
    initial_parameters = flatten_parameters(net)
    guide = net.guide if objective in ("elbo", "mean-field") else None
    pyro.infer.SVI(net.model, guide, pyro.optim.Adam({}), OBJECTIVES[objective]()).step(TASKS.batch(3))
    assert 0 < (flatten_parameters(net) - initial_parameters).abs().max() < 0.002


def test_batch_is_indexed_by_a_gpu_mask():
    batch = TASKS.batch(3)
    selected = batch.to(GPU)[torch.tensor([True, False, True], device=GPU)]
    assert_matches(selected.process.log_prob(selected), batch.process.log_prob(batch)[::2])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Raised by the imports of torch's compiler.
@pytest.mark.parametrize("compile", [False, True])
def test_run_resumes_exactly_and_loads_on_the_cpu(compile, tmp_path):
    def train_network(**options):
        with use_seed(0):
            net = make_network().to(GPU)
        fit_briefly(net, TASKS, recipe={"keep_best": True}, compile=compile, **options)
        return flatten_parameters(net).cpu()

    with pytest.raises(KeyboardInterrupt):
        train_network(out=tmp_path, callback=lambda _: signal.raise_signal(signal.SIGINT))
    assert torch.equal(train_network(out=tmp_path, resume=True), train_network())
    assert torch.equal(flatten_parameters(pnp.load(tmp_path)), train_network())


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("objective", ["elbo", "ml", "si"])
@pytest.mark.parametrize("name", [name for name in SMALL_CONFIGS if name != "linear-np"])
def test_eager_step_does_not_synchronize(name, objective, monkeypatch):
    train_on_batch = GradientSteps.train_on_batch

    def train_without_synchronizing(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return train_on_batch(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(GradientSteps, "train_on_batch", train_without_synchronizing)
    assert fit_briefly(make_network(name).to(GPU), TASKS, objective)[-1]["skipped"] == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Raised by the imports of torch's compiler.
@pytest.mark.parametrize(
    ("name", "objective", "guide_name"),
    [
        ("cnp", "ml", None),
        ("np", "elbo", None),
        ("np", "si", "on-prior"),
        ("attn-np", "ml", None),
        ("tnp", "ml", None),
        ("conv-cnp", "ml", None),
    ],
)
def test_cuda_graph_trains_as_eager_steps_do(name, objective, guide_name):
    def train_network(compile):
        with use_seed(0):
            net = make_network(name).to(GPU)
            guide = GUIDES[guide_name](net) if guide_name else None
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return fit_briefly(net, TASKS, objective, guide, compile=compile)["loss"]

    assert_matches(train_network(compile=True), train_network(compile=False), 1e-3)


@pytest.mark.parametrize("kernel", ["rbf", "tutorial-mixture"])
def test_gp_tasks_drawn_on_the_gpu_match_cpu(kernel):
    tasks = pnp.data.GPTasks(kernel)
    actual = next(draw_training_batches(tasks, 5, 0, 70, GPU))
    assert_matches(actual.get_tensors(), next(tasks.batches(5, "train", 0, 70)).get_tensors())


@pytest.mark.parametrize("name", ["np", "conv-cnp"])
def test_plots_match_cpu(name):
    def plot_mean(net):
        lines = {line.get_label(): line for line in pnp.plot.curves(net, TASKS.batch(1)).lines}
        return lines["mean"].get_ydata()

    def plot_completion(net):
        images = pnp.data.ImageTasks(torch.arange(64, dtype=torch.uint8).view(4, 4, 4))
        return pnp.plot.completions(net, images.batch(1))[2, 0].images[0].get_array().data

    for x_dim, plot in (1, plot_mean), (2, plot_completion):
        cpu_net, gpu_net = make_network_pair(name, x_dim)
        assert_matches(plot(gpu_net), plot(cpu_net))


def test_command_line_table_model_matches_cpu(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make_panel().to_csv("table.csv", index=False)
    main(f"train --data table.csv --task id --x day --y level --out model --steps 2 --device {GPU}".split())
    capsys.readouterr()

    def compute_score(device):
        main(f"evaluate model --json --batches 2 --device {device}".split())
        return json.loads(capsys.readouterr().out)["measures"]["joint/held_out"]["value"]

    def predict_quantiles(device):
        return pnp.predict_table(pnp.load("model").to(device), make_panel()).level_q95.tolist()

    assert_matches(compute_score(GPU), compute_score("cpu"), 1e-3)
    assert_matches(predict_quantiles(GPU), predict_quantiles("cpu"), 1e-3)


def test_torchrun_trains_with_nccl(tmp_path):
    command = "-m torch.distributed.run --nproc-per-node 1 --master-addr 127.0.0.1 --master-port 29618 -m pyro_np"
    options = f"train --data gp-rbf --steps 2 --device {GPU} --out"
    subprocess.run([sys.executable, *command.split(), *options.split(), tmp_path], check=True)
    assert pnp.load(tmp_path).provenance["steps"] == 2


@pytest.mark.filterwarnings("ignore:numpy.core is deprecated")  # Raised by `neuralprocesses`, if it is installed.
def test_speed_benchmark_runs(tmp_path, capsys):
    run_experiment("speed", "smoke", work=tmp_path, device=str(GPU))
    assert "| gp, np, ml | 2 |" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gp", "tutorial-images", "estimators"])
def test_study_records_that_it_ran_on_a_gpu(name, tmp_path):
    run_experiment(name, "smoke", work=tmp_path, device=str(GPU))
    results = records.read_json(tmp_path / f"{name}-smoke.json")
    assert records.format_training_cost(results).endswith("min, GPU")
