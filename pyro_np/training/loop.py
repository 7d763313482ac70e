"""The training loop."""

import math
import time
import warnings
from collections import deque
from collections.abc import Callable

from tqdm import TqdmWarning
lazy from tqdm.auto import tqdm

from ..seeding import derive_seed, use_seed
from .distributed import get_rank_and_world_size, max_across_processes
from .estimators.base import DeferredLoss
from .interrupts import defer_interrupts
from .run import Progress, Run

#: This many consecutive steps that are not finite mean that training has diverged.
_MAX_CONSECUTIVE_FAILURES = 20
#: A GPU's losses are read after at most this many steps, since reading one waits for the device.
_MAX_DEFERRED_LOSSES = 32
_PROGRESS_BAR_INTERVAL_SECONDS = 0.5


def run_steps(run: Run, start_time: float, callback: Callable[[dict[str, float]], None] | None, show_bar: bool) -> None:
    """Take the estimator's remaining steps. `start_time` is the monotonic time at which this `fit` began."""
    state = run.progress
    estimator = run.estimator
    device = estimator.setup.net.device
    rank, _ = get_rank_and_world_size()
    seed = derive_seed(estimator.setup.seed, rank) if rank else estimator.setup.seed
    validation_interval = math.ceil(estimator.num_steps / estimator.setup.recipe.validations)
    earlier_seconds = state.seconds
    loss_queue = _LossQueue(state, min(_MAX_CONSECUTIVE_FAILURES, estimator.num_steps))
    progress_bar = _create_progress_bar(estimator.num_steps, state.step, show_bar)
    with defer_interrupts(run.directory is not None) as interrupt, progress_bar:
        run.write_checkpoint()  # A directory that cannot be written should fail now.
        try:
            while not state.finished:
                with use_seed(derive_seed(seed, state.earlier_steps + state.step), device):
                    loss = estimator.take_step(state.step)
                state.step += 1
                is_validation_due = state.step % validation_interval == 0 or run.is_at_last_step
                loss_queue.append(loss)
                if is_validation_due:
                    loss_queue.flush()
                state.seconds = earlier_seconds + time.monotonic() - start_time
                loss_queue.check_divergence()
                if is_validation_due:
                    record = run.record_validation()
                    progress_bar.set_postfix(log_likelihood=f"{record['log_likelihood']:.3f}", refresh=False)
                    if callback is not None and rank == 0:
                        callback(dict(record))
                progress_bar.update()
                signal_number = max_across_processes(interrupt.signal_number, device)
                if signal_number:
                    interrupt.signal_number = signal_number
                    break
                if run.is_checkpoint_due:
                    loss_queue.flush()
                    run.write_checkpoint()
        finally:
            if not interrupt.forced:
                loss_queue.flush()
                run.write_checkpoint()


class _LossQueue:
    """Passes the steps' losses on to `progress`, deferred ones in groups, and counts consecutive skipped steps."""

    def __init__(self, progress: Progress, max_failures: int) -> None:
        self.progress = progress
        self.max_failures = max_failures
        self.failure_count = 0
        self._pending: deque[float | DeferredLoss | None] = deque()

    def append(self, loss: float | DeferredLoss | None) -> None:
        self._pending.append(loss)
        if not callable(loss) or len(self._pending) == _MAX_DEFERRED_LOSSES:
            self.flush()

    def flush(self) -> None:
        while self._pending:
            pending_loss = self._pending.popleft()
            loss = pending_loss() if callable(pending_loss) else pending_loss
            self.progress.add_loss(loss)
            self.failure_count = self.failure_count + 1 if loss is None else 0

    def check_divergence(self) -> None:
        if self.failure_count >= self.max_failures:
            raise FloatingPointError(
                f"the loss or its gradient was not finite for {self.failure_count} steps, up to step "
                f"{self.progress.step}; the weights are the last finite ones. "
                "Try a lower learning rate or a higher min_scale"
            )


def _create_progress_bar(total: int, initial: int, show: bool) -> tqdm:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TqdmWarning)  # Without ipywidgets a notebook gets the text bar.
        return tqdm(
            total=total, initial=initial, disable=not show, unit="step", mininterval=_PROGRESS_BAR_INTERVAL_SECONDS
        )
