"""Ctrl-C and SIGTERM between steps, and never inside one."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

#: A shell reports a process that a signal ended with this plus the signal's number.
_SIGNAL_EXIT_OFFSET = 128


@dataclass
class Interrupt:
    #: The signal that has asked the run to stop, or 0.
    signal_number: int = 0
    #: Set by a second Ctrl-C, which may arrive inside a step and leave the weights partly updated.
    forced: bool = False


@contextmanager
def defer_interrupts(include_sigterm: bool) -> Iterator[Interrupt]:
    """Record a signal and postpone it. If the block then ends normally, the signal has its usual effect."""
    interrupt = Interrupt()

    def handle(signal_number: int, _: object) -> None:
        if interrupt.signal_number and signal_number == signal.SIGINT:
            interrupt.forced = True
            raise KeyboardInterrupt
        interrupt.signal_number = signal_number

    signals = [signal.SIGINT, signal.SIGTERM] if include_sigterm else [signal.SIGINT]
    if threading.current_thread() is not threading.main_thread():  # Only that one may set handlers.
        signals = []
    previous = {number: signal.signal(number, handle) for number in signals if signal.getsignal(number) is not None}
    try:
        yield interrupt
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if interrupt.signal_number == signal.SIGINT:
        raise KeyboardInterrupt
    if interrupt.signal_number:
        signal.raise_signal(interrupt.signal_number)
        # The user's own handler has returned, and the run is not finished.
        raise SystemExit(_SIGNAL_EXIT_OFFSET + interrupt.signal_number)
