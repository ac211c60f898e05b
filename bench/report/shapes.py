"""What a report needs of each job's JSON, so that a damaged file is named before it is drawn."""

import json
from dataclasses import dataclass
from typing import Any

from accl import _files
from accl.bench import comparison
from accl.bench.options import HALVES
from accl.bench.report.testbeds import Testbed
from accl.bench.train import summary
from accl.errors import InvalidArgumentError


@dataclass(frozen=True)
class _Number:
    least: float


@dataclass(frozen=True)
class _Maybe:
    """It may be null or left out."""

    shape: Any


_MOST = 1e18
_ANY, _AMOUNT, _POSITIVE = _Number(-_MOST), _Number(0), _Number(1e-12)

# A shape is one of the above, `str`, a list of one shape, or a dict of shapes by key. The key `str`
# stands for any key.
_JOB = {
    **dict.fromkeys(("bed", "date", "command", "machine", "accl"), str),
    "failure": _Maybe(str),
}
_TIMING = {"time": _POSITIVE, "bus_bw": _AMOUNT, "nwrong": _Maybe(_AMOUNT)}
_OURS = {
    **_TIMING,
    **{f"{name}_limit": _Maybe(_AMOUNT) for name in ("wire", "pcie", "memory")},
    "peers": {str: _Maybe({**_TIMING, "ratio": _Maybe(_POSITIVE)})},
}
_SWEEP = {
    "config": {"collective": str},
    "runs": {str: {"library": str, "setting": {str: str}}},
    "results": [{"size": _AMOUNT, "type": str, **dict.fromkeys(HALVES, _Maybe(_OURS))}],
}
_TRAINED = {
    **dict.fromkeys(("samples_per_second", "step_seconds"), _POSITIVE),
    **dict.fromkeys(("efficiency", "ratio"), _Maybe(_POSITIVE)),
    **dict.fromkeys(("exposed_seconds", "loss"), _Maybe(_ANY)),
    "fault": _Maybe(str),
}
_TRAINING = {
    "config": {
        **dict.fromkeys(("ranks", "batch"), _AMOUNT),
        "precision": str,
        "netns": [str],
        "wire_rate": _Maybe(_AMOUNT),
    },
    "runs": {
        str: {
            "backend": str,
            "setting": {str: str},
            "gpu": _Maybe(str),
            **dict.fromkeys(("ranks_on_a_gpu", "cores"), _Maybe(_AMOUNT)),
        }
    },
    "results": [
        {"model": str, "parallel": str, "compute_seconds": _Maybe(_AMOUNT), "runs": {str: _TRAINED}}
    ],
}


def checked_job(job: dict[str, Any]) -> dict[str, Any]:
    """All but its result. What may be left out is filled in as None."""
    return dict(_checked(job, _JOB, ""))


def checked_result(testbed: Testbed, result: Any) -> Any:
    """None if the job wrote nothing."""
    if result is None or testbed.kind == "script":
        return _checked(result, _Maybe(str), "result")
    writer, shape = (comparison, _SWEEP) if testbed.kind == "sweep" else (summary, _TRAINING)
    if not isinstance(result, dict) or result.get("format") != writer.FORMAT:
        raise InvalidArgumentError(f"it is damaged: `{writer.FORMAT}` did not write its result")
    _files.check_version(result.get("version"), writer.VERSION)
    result = _checked(result, shape, "result")
    if testbed.kind == "sweep":
        timings = (row[half] for row in result["results"] for half in HALVES if row[half])
        named = {label for timing in timings for label in timing["peers"]}
    else:
        result["results"] = [case for case in result["results"] if case["runs"]]
        named = {"compute", *(name for case in result["results"] for name in case["runs"])}
    if unknown := named - result["runs"].keys():
        raise InvalidArgumentError(f"it is damaged: result.runs lacks {min(unknown)!r:.40}")
    return result


def _checked(value: Any, shape: Any, place: str) -> Any:
    if isinstance(shape, _Maybe):
        return None if value is None else _checked(value, shape.shape, place)
    if isinstance(shape, _Number):
        if type(value) in (int, float) and shape.least <= value <= _MOST:
            return value
    elif isinstance(shape, list):
        if isinstance(value, list):
            return [_checked(item, shape[0], f"{place}[{i}]") for i, item in enumerate(value)]
    elif isinstance(shape, dict):
        if isinstance(value, dict):
            shapes = dict.fromkeys(value, shape[str]) if str in shape else shape
            return value | {
                key: _checked(value.get(key), inner, f"{place}.{key}".lstrip("."))
                for key, inner in shapes.items()
            }
    elif isinstance(value, str):
        return value
    found = "missing" if value is None else f"{json.dumps(value):.40}"
    raise InvalidArgumentError(f"it is damaged: {place} is {found}")
