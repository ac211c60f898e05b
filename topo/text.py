"""Turns a file into plain lines, however it was saved or pasted."""

import json
import re
from pathlib import Path

from accl.errors import InvalidArgumentError

MAX_BYTES = 1 << 20
MAX_GPUS = 256
MAX_NICS = 2048
MAX_LANES = 255
MAX_DEPTH = 32

# Pastes keep a colour code's escape character, drop it, or spell it in one of these ways.
_COLOUR = re.compile(r"(?:\^\[|\\e|\\033|\\x1[bB]|ESC|[\x1b\u241b\u2190\ufffd])?\[[0-9;]{0,20}m")
_TERMINAL_CONTROL = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\][^\x07\x1b\n]*\x07|\(B)")
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060\x1a]|\xef\xbb\xbf")


def read_lines(path: Path) -> list[str]:
    """Without colour codes and invisible characters. Lines keep their numbers."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read it: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InvalidArgumentError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
    text = data.decode(json.detect_encoding(data), "replace")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise fault(line, "a NUL byte shows that this is not text; unpack it if it is compressed")
    for noise in (_INVISIBLE, _TERMINAL_CONTROL, _COLOUR):
        text = noise.sub("", text)
    # In Windows-1252 a no-break space is a byte that does not decode.
    return re.split(r"\r\r?\n|\r|\n", re.sub("[\xa0\ufffd]", " ", text))


def fault(line: int, message: str) -> InvalidArgumentError:
    """The error for a line, counted from 1."""
    return InvalidArgumentError(f"line {line}: {message}")


def quote(text: str) -> str:
    """A piece of a file, short and safe enough for a message."""
    return repr(text if len(text) <= 40 else text[:40] + "...")
