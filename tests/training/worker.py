"""A training process that tests kill and resume: `python -m tests.training.worker DIRECTORY INIT_METHOD`."""

import os
import sys
import time

import torch

import pyro_np as pnp
from pyro_np.seeding import use_seed
from pyro_np.training.estimators import GradientSteps, TrainingSetup
from tests.support import fit_briefly, make_network

NUM_STEPS = 60
#: Unequal shards of a batch of five tasks, by rank.
SHARDS = [slice(2), slice(2, 5)]


def train_model(out=None, steps=NUM_STEPS, **options):
    """Return the trained network and its guide."""
    with use_seed(0):
        net = make_network()
        guide = pnp.guides.OnPrior(net)
    recipe = dict(validations=6, keep_best=True)
    fit_briefly(net, pnp.data.GPTasks(), None, guide, steps, out=out, recipe=recipe, **options)
    return net, guide


def compute_step_gradient(batch):
    """Return the gradient that this process's optimizer receives for one step on `batch`."""
    with use_seed(0):
        net = make_network("cnp").double()
    setup = TrainingSetup(
        net=net,
        tasks=pnp.data.GPTasks(),
        recipe=pnp.recipe(),
        objective=pnp.MLNP(),
        guide=None,
        seed=0,
        m_steps=1,
        train_model=True,
        earlier_steps=0,
        validation_batches=[batch],
    )
    estimator = GradientSteps()
    estimator.prepare(setup)
    received = []

    def record_gradients(loss, gradients, rate):
        received.extend(gradients)
        return loss.isfinite()

    estimator.optimizer.step = record_gradients
    estimator.train_on_batch(batch, 1.0)
    return torch.cat([gradient.flatten() for gradient in received])


def main(output_directory, init_method):
    torch.set_num_threads(1)
    # Write a checkpoint after every step, so that some kills arrive during a write.
    pnp.training.run.CHECKPOINT_SECONDS = 0
    time.monotonic = lambda: 0.0

    is_distributed = "RANK" in os.environ
    if is_distributed:
        rank = int(os.environ["RANK"])
        torch.distributed.init_process_group("gloo", init_method, rank=rank, world_size=len(SHARDS))
        gradient = compute_step_gradient(pnp.data.GPTasks().batch(5)[SHARDS[rank]])
        torch.save(gradient, f"{output_directory}.{rank}")
    train_model(output_directory, resume=True)
    if is_distributed:  # A process group that is still open at exit can abort the interpreter.
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
