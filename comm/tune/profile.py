"""Adds a cluster's rules to a profile. The core reads profiles, here as in every job."""

import contextlib
import fcntl
import itertools
import json
import os
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from accl import _core, _files
from accl._ownership import FOLDER_MODE
from accl.errors import InvalidArgumentError, UnsupportedError
from accl.tuning import COLLECTIVES, Rule

DOUBLINGS = 64  # Doubling k holds the sizes that have k bits.


class Cluster(NamedTuple):
    shape: dict[str, str]
    rules: list[Rule]


def default_path() -> Path | None:
    """Where jobs look under the present settings, if they do."""
    return Path(os.fsdecode(path)) if (path := _core.profile_path()) else None


def read(path: Path) -> list[Cluster]:
    """Raises an OSError, or an Error whose text follows "the file", as "is corrupt"."""
    if path.exists() and not path.is_file():
        raise InvalidArgumentError("is not a file")
    with path.open("rb") as file:
        found = _core.parse_profile(file.read(_core.MOST_PROFILE_BYTES + 1))
    return [Cluster(shape, [Rule(**rule) for rule in rules]) for shape, rules in found]


def load(path: Path) -> list[Cluster]:
    """Nothing if there is no file. Raises an Error that says what is wrong with any other."""
    try:
        return read(path)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (InvalidArgumentError, UnsupportedError) as error:
        raise type(error)(f"{path} {error}") from None


def check_writable(path: Path) -> None:
    """Raises now what `save` would raise once the measuring is done."""
    _earlier(path)
    with _files.writing(path):
        path.resolve().parent.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


def save(path: Path, clusters: Iterable[Cluster], keep_buffer: bool = False) -> Path | None:
    """Each cluster's rules take the place of the earlier ones for the calls that they cover.

    `keep_buffer` is for rules whose socket buffer was not measured: the earlier one stays.
    A file that is no profile is kept under another name, which is returned.
    """
    with _files.writing(path):
        path = path.resolve()  # A link stays one.
        path.parent.mkdir(FOLDER_MODE, parents=True, exist_ok=True)
        with _locked(path.parent):
            earlier = _earlier(path)
            kept = {tuple(one.shape.items()): one for one in earlier or []}
            for shape, rules in clusters:
                old = kept.get(tuple(shape.items()), Cluster(shape, []))
                related = [one for one in kept.values() if _has_same_hosts(one.shape, shape)]
                deciding = rules
                if keep_buffer or not rules:
                    deciding = [rule for one in related for rule in one.rules]
                size = next(filter(None, (rule.socket_buffer_bytes for rule in deciding)), None)
                for one in (*related, Cluster(shape, _merge(rules, old.rules))):
                    kept[tuple(one.shape.items())] = _with_buffer(one, size)
            data = encode(kept.values())
            try:
                _core.parse_profile(data)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(
                    f"{path} is left as it was, because the result {error}. Name another with -o"
                ) from None
            aside = None
            if earlier is None:
                aside = path.with_name(f"{path.name}.bad-{uuid.uuid4().hex[:6]}")
                path.rename(aside)
            _files.write(path, data)
            if (mode := path.stat().st_mode) & stat.S_IWOTH:  # Jobs would not follow it.
                with contextlib.suppress(OSError):  # Not every file system keeps modes.
                    path.chmod(mode & ~stat.S_IWOTH)
    return aside


def _has_same_hosts(shape: Mapping[str, str], other: Mapping[str, str]) -> bool:
    return {**shape, "gpus": ""} == {**other, "gpus": ""}


def _merge(new: Sequence[Rule], old: Sequence[Rule]) -> list[Rule]:
    """A rule with no end was measured only at its start, so it yields to any that starts later."""
    starts = {one.collective: one.min_bytes for one in new if one.max_bytes is None}
    beyond = [
        one
        for one in condense([replace(one, socket_buffer_bytes=None) for one in old])
        if 0 < 2 * starts.get(one.collective, 0) <= one.min_bytes
    ]
    return [*beyond, *new, *old]


def _with_buffer(cluster: Cluster, size: int | None) -> Cluster:
    """A rank's host and CUDA calls all get one, since each change of it takes new connections."""
    rest = (Rule(name, bool(cluster.shape["gpus"])) for name in COLLECTIVES)
    rules = [replace(one, socket_buffer_bytes=size) for one in (*cluster.rules, *rest)]
    return Cluster(cluster.shape, condense(rules))


def condense(rules: Sequence[Rule]) -> list[Rule]:
    """Rules to the same effect that do not overlap, and none of which leaves all as it is."""
    condensed = []
    for name, cuda in itertools.product(COLLECTIVES, (False, True)):
        default = Rule(name, cuda)
        knobs = [default] * DOUBLINGS
        for rule in reversed(rules):
            if (rule.collective, rule.cuda) == (name, cuda):
                last = DOUBLINGS - 1 if rule.max_bytes is None else rule.max_bytes.bit_length()
                for doubling in range(rule.min_bytes.bit_length(), min(last + 1, DOUBLINGS)):
                    knobs[doubling] = replace(rule, min_bytes=0, max_bytes=None)
        for rule, run in itertools.groupby(range(DOUBLINGS), knobs.__getitem__):
            doublings = list(run)
            most = None if doublings[-1] == DOUBLINGS - 1 else (1 << doublings[-1]) - 1
            if rule != default:
                condensed.append(replace(rule, min_bytes=1 << doublings[0] >> 1, max_bytes=most))
    return condensed


def encode(clusters: Iterable[Cluster]) -> bytes:
    """A rule on each line, which people can read and edit."""

    def listed(items: Iterable[str], indent: str) -> str:
        lines = ",".join(f"\n{indent}  {item}" for item in items)
        return f"[{lines}\n{indent}]" if lines else "[]"

    def of_cluster(shape: Mapping[str, str], rules: Sequence[Rule]) -> str:
        given = (
            {
                key: value
                for key, value in asdict(rule).items()
                if key != "cuda" and value is not None
            }
            for rule in rules
        )
        rows = listed(map(json.dumps, given), " " * 6)
        return f'{{\n      "shape": {json.dumps(shape)},\n      "rules": {rows}\n    }}'

    body = listed(itertools.starmap(of_cluster, clusters), "  ")
    head = f'"format": "accl-profile",\n  "version": {_core.PROFILE_VERSION}'
    return f'{{\n  {head},\n  "clusters": {body}\n}}\n'.encode()


def _earlier(path: Path) -> list[Cluster] | None:
    """None for a file that is no profile. A newer one is another installation's, and stays."""
    try:
        return load(path)
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}. Name another file with -o") from None
    except InvalidArgumentError:
        if path.is_file() and os.access(path, os.R_OK):
            return None
        raise


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps two tunes that end together from dropping each other's clusters."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no such locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
