"""Checkpoints: runs that are killed, interrupted, out of disk space or distributed lose no work."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch
from torch.testing import assert_close

import pyro_np as pnp
from tests.support import SineTasks, fit_briefly, flatten_parameters, make_network, raise_interrupt
from tests.training import worker

LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def flatten_modules(modules):
    return torch.cat([flatten_parameters(module) for module in modules])


def load_parameters(directory):
    """Return the saved parameters of the network and its guide as one vector."""
    net = pnp.load(directory)
    return flatten_modules([net, pnp.load_guide(directory, net)])


def read_run_record(directory):
    return json.loads((directory / "model.json").read_text())["run"]


def read_step(directory):
    """Return the step of the checkpoint in `directory`, or -1 if there is none."""
    with suppress(FileNotFoundError):
        return read_run_record(directory)["step"]
    return -1


def wait_for_step(directory, step, process):
    while read_step(directory) < step and process.poll() is None:
        time.sleep(0.002)


def start_workers(directory, num_processes):
    init_method = (directory.parent / f"store{time.time_ns()}").as_uri()
    command = [sys.executable, "-m", worker.__name__, directory, init_method]
    if num_processes == 1:
        return [subprocess.Popen(command)]
    environments = [os.environ | LOOPBACK_ENVIRONMENT | {"RANK": str(rank)} for rank in range(num_processes)]
    return [subprocess.Popen(command, env=environment) for environment in environments]


def train_to_completion(directory, num_processes):
    assert [process.wait(300) for process in start_workers(directory, num_processes)] == [0] * num_processes
    return load_parameters(directory)


def make_torchrun_command(port, options, directory):
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    return [sys.executable, *launcher.split(), "-m", "pyro_np", "train", *options.split(), "--out", directory]


@pytest.mark.slow
@pytest.mark.parametrize("num_processes", [1, 2])
def test_killed_run_resumes_to_identical_parameters(tmp_path, num_processes):
    rng = random.Random(num_processes)
    directory = tmp_path / "killed"
    for step in rng.randrange(1, 15), rng.randrange(25, 35):
        processes = start_workers(directory, num_processes)
        wait_for_step(directory, step, processes[0])
        time.sleep(rng.random() / 50)
        for process in processes:
            process.kill()
            process.wait()
        assert step <= read_step(directory) < worker.NUM_STEPS

    actual = train_to_completion(directory, num_processes)
    expected = train_to_completion(tmp_path / "reference", num_processes)
    assert torch.equal(actual, expected)
    if num_processes == 2:
        full_batch_gradient = worker.compute_step_gradient(pnp.data.GPTasks().batch(5))
        for rank in 0, 1:
            assert_close(torch.load(tmp_path / f"reference.{rank}"), full_batch_gradient)


@pytest.mark.slow
def test_torchrun_prints_from_one_rank(tmp_path):
    command = make_torchrun_command(
        29617, "--data gp-rbf --model linear-np --objective ml --nodes 2 --steps 2", tmp_path
    )
    output = subprocess.check_output(command, env=os.environ | LOOPBACK_ENVIRONMENT, text=True)
    assert output.count("saved in") == 1
    assert read_run_record(tmp_path)["settings"]["processes"] == 2


@pytest.mark.slow
def test_sigterm_under_torchrun_writes_a_checkpoint(tmp_path):
    command = make_torchrun_command(29618, "--data gp-rbf --model cnp --steps 40000", tmp_path)
    process = subprocess.Popen(command, env=os.environ | LOOPBACK_ENVIRONMENT)
    wait_for_step(tmp_path, 0, process)
    process.terminate()
    process.wait(60)
    assert read_step(tmp_path) > 0


def test_sigint_writes_a_checkpoint_that_resumes_exactly(tmp_path):
    original_handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        worker.train_model(tmp_path, 12, callback=lambda _: signal.raise_signal(signal.SIGINT))
    assert read_step(tmp_path) == 2
    assert signal.getsignal(signal.SIGINT) == original_handler

    worker.train_model(tmp_path, 12, resume=True)
    assert torch.equal(load_parameters(tmp_path), flatten_modules(worker.train_model(None, 12)))
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [2, 4, 6, 8, 10, 12]


def test_sigterm_writes_a_checkpoint_before_calling_the_previous_handler(tmp_path):
    saved_steps = []

    def record_saved_step(*_):
        saved_steps.append(pnp.load(tmp_path).provenance["steps"])

    def send_sigterm(_):
        signal.raise_signal(signal.SIGTERM)

    original_handler = signal.signal(signal.SIGTERM, record_saved_step)
    try:
        with pytest.raises(SystemExit):
            fit_briefly(make_network(), SineTasks(), out=tmp_path, callback=send_sigterm)
    finally:
        signal.signal(signal.SIGTERM, original_handler)
    assert saved_steps == [2]


def test_existing_run_is_replaced_only_with_overwrite(tmp_path):
    worker.train_model(tmp_path, 2)
    saved_parameters = load_parameters(tmp_path)
    with pytest.raises(ValueError, match="already holds a model"):
        worker.train_model(tmp_path, 2)
    with pytest.raises(ValueError, match="cannot resume with seed=1"):
        worker.train_model(tmp_path, 2, resume=True, seed=1)
    assert torch.equal(load_parameters(tmp_path), saved_parameters)

    worker.train_model(tmp_path, 2, overwrite=True, seed=1)
    assert not torch.equal(load_parameters(tmp_path), saved_parameters)


def test_overwrite_keeps_the_old_model_until_the_new_run_finishes(tmp_path):
    old_net = make_network()
    fit_briefly(old_net, SineTasks(), out=tmp_path)
    with suppress(KeyboardInterrupt):
        fit_briefly(make_network(), SineTasks(), seed=1, out=tmp_path, overwrite=True, callback=raise_interrupt)
    assert torch.equal(flatten_parameters(pnp.load(tmp_path)), flatten_parameters(old_net))

    new_net = make_network()
    fit_briefly(new_net, SineTasks(), seed=1, out=tmp_path, resume=True)
    assert torch.equal(flatten_parameters(pnp.load(tmp_path)), flatten_parameters(new_net))
    assert not (tmp_path / "unfinished").exists()


@pytest.mark.parametrize(
    ("original_tasks", "other_tasks"),
    [
        (SineTasks(), SineTasks(amplitude=1.01)),
        (SineTasks(), SineTasks(offset=0.01)),
        ([SineTasks().batch(seed=1)], [SineTasks().batch()]),
    ],
)
def test_resume_rejects_different_data(tmp_path, original_tasks, other_tasks):
    with suppress(KeyboardInterrupt):
        fit_briefly(make_network(), original_tasks, out=tmp_path, callback=raise_interrupt)
    with pytest.raises(ValueError, match="expected the same data"):
        fit_briefly(make_network(), other_tasks, out=tmp_path, resume=True)


def test_run_locks_its_directory_against_fit_and_save(tmp_path):
    net = make_network()

    def assert_directory_is_locked(_):
        with pytest.raises(ValueError, match="in use by another run"):
            fit_briefly(make_network(), SineTasks(), out=tmp_path, resume=True)
        with pytest.raises(ValueError, match="in use by another run"):
            pnp.save(tmp_path, net)

    assert len(fit_briefly(net, SineTasks(), out=tmp_path, callback=assert_directory_is_locked)) == 3


@pytest.mark.parametrize("num_files_written", [0, 1])
def test_full_disk_leaves_the_last_checkpoint_intact(tmp_path, monkeypatch, num_files_written):
    successful_calls = iter(range(3 + num_files_written))  # The initial checkpoint writes three files.

    def fsync_until_full(_):
        if next(successful_calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fsync_until_full)
        worker.train_model(tmp_path, 4)
    assert read_step(tmp_path) == 0

    worker.train_model(tmp_path, 4, resume=True)
    assert torch.equal(load_parameters(tmp_path), flatten_modules(worker.train_model(None, 4)))
    assert len(list(tmp_path.glob("[!.]*"))) == 3
    assert not list(tmp_path.glob("*.partial"))
