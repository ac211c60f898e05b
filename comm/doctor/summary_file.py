"""The file that `accl doctor --full` writes, for a user to send to ACCL's developers.

It holds only what is listed here, so that a new fact or setting stays out until someone adds it.
"""

import re
from dataclasses import asdict
from typing import Any

import accl
from accl.doctor.report import Facts, Report

FORMAT, VERSION = "accl-doctor", 1

_FACTS = (
    "local_rank",
    "versions",
    "build",
    "descriptors",
    "locked_memory",
    "cpus",
    "cpu_quota",
    "topology",
    "rdma_devices",
)
# The messages of other topics quote settings, files and compilers.
_QUOTED_TOPICS = ("versions", "limits", "gpus", "group", "bandwidth", "results", "order", "speed")
_PATH = re.compile(r"(?<!\w)~?/[^\s,;\"')]+")
_ADDRESS = re.compile(
    r"\b\d{1,3}(\.\d{1,3}){3}\b|(?<![\w:])(?=[0-9a-f:]*::|([0-9a-f]+:){7})[0-9a-f:]+(%\w+)?", re.I
)


def contents(report: Report, complete: bool) -> dict[str, Any]:
    host_of = {rank: number for number, host in enumerate(report.hosts()) for rank in host}
    numbers = {facts["name"]: host_of[rank] for rank, facts in report.ranks.items()}
    names = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))

    def anonymous(text: str) -> str:
        if names:
            text = re.sub(rf"(?<!\w)({names})(?!\w)", lambda name: f"#{numbers[name[0]]}", text)
        return _ADDRESS.sub("ADDRESS", _PATH.sub("PATH", text))

    whole = report.as_json()
    return {
        "format": FORMAT,
        "version": VERSION,
        "complete": complete,
        **{key: whole[key] for key in ("ok", "launcher", "size", "group", "peer_access")},
        "findings": [
            {
                "level": one.level,
                "topic": one.topic,
                "ranks": one.ranks,
                "message": anonymous(one.message) if one.topic in _QUOTED_TOPICS else None,
            }
            for one in report.findings
        ],
        "ranks": [
            {"rank": rank, "host": host_of[rank], **_describe(facts)}
            for rank, facts in sorted(report.ranks.items())
        ],
        "links": [asdict(link) | {"error": anonymous(link.error)} for link in report.links],
        **{key: whole[key] for key in ("calls", "orders")},
    }


def _describe(facts: Facts) -> Facts:
    allowed = {row.name: row.values for row in accl.list_settings()}

    def shown(name: str) -> str:
        """A value that is one of a list, or a quantity. Any other could be a name or a key."""
        value, values = facts["settings"][name], allowed.get(name, "")
        is_quantity = values.startswith(("a whole number", "seconds"))
        return str(value) if is_quantity or value in values.split(", ") else "(set)"

    return {
        **{key: facts.get(key) for key in _FACTS},
        "gpus": [{k: v for k, v in gpu.items() if k != "uuid"} for gpu in facts["gpus"]],
        "transport": facts["transport"].partition(" ")[0],
        "settings": {name: shown(name) for name in facts["changed_settings"]},
    }
