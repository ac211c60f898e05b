"""The argparse types that several commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from accl._ranks import MOST_RANKS
from accl.errors import InvalidArgumentError

_MOST_SECONDS = 10**6


def refuse(condition: object, message: str) -> None:
    """For flags that are each good, and do not go together."""
    if condition:
        raise InvalidArgumentError(message)


def whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text[:99]) <= most:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def rank_count(least: int = 1) -> Callable[[str], int]:
    return whole(least, MOST_RANKS)


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value <= _MOST_SECONDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time above 0 and up to 10^6 seconds")
    return value


def some_of(known: tuple[str, ...], *also: str) -> Callable[[str], tuple[str, ...]]:
    """A list with commas. `also` are further words that the caller takes, for the message."""

    def parse(text: str) -> tuple[str, ...]:
        chosen = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
        for name in chosen:
            if name not in known:
                raise argparse.ArgumentTypeError(
                    f"{name!r} is not one of {', '.join(known + also)}"
                )
        return chosen

    return parse


def new_file(text: str) -> Path:
    file = Path(text)
    if file.is_dir() or not file.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text}: cannot write a file there")
    return file
