"""The `pyro-np` command. It only passes options on to the Python API."""

import sys
from collections.abc import Callable

import tyro

from .tables import predict, sample
from .training import demo, evaluate, train

#: The shell's convention for a process ended by a signal: 128 plus SIGINT's number.
_INTERRUPTED_EXIT_CODE = 130


def main(arguments: list[str] | None = None) -> None:
    """Run the subcommand in `arguments`, by default `sys.argv`. Expected errors exit with one line and no traceback."""
    functions: list[Callable] = [demo, train, evaluate, predict, sample]
    commands = {function.__name__: function for function in functions}
    try:
        tyro.extras.subcommand_cli_from_dict(
            commands,
            prog="pyro-np",
            description="Neural processes as Pyro programs.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"pyro-np: error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. `train --resume` continues a run from its checkpoint.", file=sys.stderr)
        sys.exit(_INTERRUPTED_EXIT_CODE)
