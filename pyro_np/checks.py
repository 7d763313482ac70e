"""Validation of named choices and integer arguments, with uniform error messages."""

from collections.abc import Collection, Mapping
from numbers import Integral


def check_choice(description: str, name: str, choices: Collection[str]) -> str:
    """Return `name` if it is in `choices`. `description` names the argument in the error message."""
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"unknown {description} {name!r}; expected one of: {', '.join(choices)}")
    return name


def get_choice[T](description: str, name: str, choices: Mapping[str, T]) -> T:
    """Return `choices[name]`, with the error of `check_choice` for an unknown `name`."""
    return choices[check_choice(description, name, choices)]


def check_minimum(minimum: int, /, **arguments: int) -> None:
    """Check that each keyword argument is an integer of at least `minimum`. Booleans are rejected."""
    for name, value in arguments.items():
        is_integer = isinstance(value, Integral) and not isinstance(value, bool)
        if not is_integer or value < minimum:
            raise ValueError(f"{name} is {value!r}; expected a whole number of at least {minimum}")
