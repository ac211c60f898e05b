"""Tells the core which files are not the user's, so that its records skip their frames."""

import contextlib
import importlib.util
import os
import threading
from pathlib import Path

from accl import _core


def start_recording() -> None:
    plumbing = [Path(__file__).parent]
    with contextlib.suppress(ValueError):  # A stand-in for torch need have no spec.
        torch = importlib.util.find_spec("torch")
        if torch and torch.origin:
            plumbing.append(Path(torch.origin).parent)
    start = Path("/nowhere")
    with contextlib.suppress(FileNotFoundError):
        start = Path.cwd()
    standard_library = Path(threading.__file__).parent
    _core.record_call_sites(_prefix(start), _prefix(standard_library), map(_prefix, plumbing))
    _find_main_thread()
    os.register_at_fork(after_in_child=_find_main_thread)


def _prefix(folder: Path) -> bytes:
    return f"{folder}/".encode(errors="surrogatepass")


def _find_main_thread() -> None:
    _core.set_main_thread(threading.main_thread().ident or 0)
