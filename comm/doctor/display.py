"""The report for a terminal. All text goes through _text, so that none is taken for markup."""

import statistics
from collections.abc import Callable, Iterable

from rich.console import Console
from rich.table import Table
from rich.text import Text

from accl._ranks import name_ranks, ranks_by, spans
from accl._text import count, printable
from accl.doctor.report import Facts, Report, Trial, latency_text, rate_text
from accl.sizes import format_bytes

_MOST_FINDINGS = 40
_MOST_IN_MATRIX = 8


def show(report: Report) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    started = "" if report.launcher == "none" else f", under {report.launcher}"
    hosts = count(len(report.hosts()), "host")
    ranks = f"{len(report.ranks)} of {count(report.size, 'rank')}"
    console.print(_text(f"accl doctor: {ranks} on {hosts}{started}", "bold"))
    tables = [_summary(report)]
    if report.links:
        tables.append(_hosts(report))
        if len(report.hosts()) <= _MOST_IN_MATRIX:
            tables.append(_matrix(report))
    for memory in dict.fromkeys(trial.memory for trial in report.calls):
        tables.append(_calls([trial for trial in report.calls if trial.memory == memory]))
    if report.orders:
        tables.append(_orders(report.orders))
    for table in tables:
        console.print("", table)
    console.print()
    for finding in report.findings[:_MOST_FINDINGS]:
        label = _text(f"{finding.level}: ", "bold red" if finding.level == "problem" else "yellow")
        where = f" [{name_ranks(finding.ranks)}]" if finding.ranks else ""
        console.print(label + _text(finding.message + where), soft_wrap=True)
        console.print(_text(f"    {finding.remedy}"), soft_wrap=True)
    if (more := len(report.findings) - _MOST_FINDINGS) > 0:
        console.print(_text(f"--json lists {more} more."))
    if problems := sum(finding.level == "problem" for finding in report.findings):
        console.print(_text(f"Found {count(problems, 'problem')}.", "bold red"))
    else:
        console.print(_text("All is well.", "bold green"))


def _text(words: object, style: str = "") -> Text:
    return Text(printable(str(words)), style=style)


def _listed(words: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(words)) or "none"


def _build(facts: Facts) -> str:
    build = facts["build"]
    cuda = f"CUDA {build['cuda']}" if build["cuda"] else "no CUDA"
    return f"ACCL {facts['versions']['ACCL']}, {build['compiler']}, {cuda}, {build['simd']}"


def _versions(facts: Facts) -> str:
    versions = facts["versions"].items()
    return _listed(f"{name} {version}" for name, version in versions if version and name != "ACCL")


def _limits(facts: Facts) -> str:
    locked = facts["locked_memory"]
    quota = f" (quota: {facts['cpu_quota']:g})" if facts["cpu_quota"] else ""
    return (
        f"{facts['descriptors'] or 'unlimited'} descriptors, "
        f"{'unlimited' if locked is None else f'{locked >> 10} KiB of'} locked memory, "
        f"{count(len(facts['cpus']), 'core')}{quota}"
    )


def _gpus(facts: Facts) -> str:
    names = [gpu["name"] for gpu in facts["gpus"]]
    return _listed(f"{names.count(name)} x {name}" for name in names)


def _profile(facts: Facts) -> str:
    profile = facts["profile"]
    return f"{profile['path']}, for {count(profile['clusters'], 'cluster')}" if profile else "none"


_ROWS: dict[str, Callable[[Facts], str]] = {
    "build": _build,
    "versions": _versions,
    "torch adapter": lambda facts: (facts["adapter"] or {}).get("state", ""),
    "settings": lambda facts: _listed(
        f"{name}={facts['settings'][name]:.40}" for name in facts["changed_settings"]
    ),
    "limits": _limits,
    "GPUs": _gpus,
    "network": lambda facts: facts["transport"],
    "RDMA devices": lambda facts: _listed(facts["rdma_devices"]),
    "profile": _profile,
}


def _summary(report: Report) -> Table:
    table = Table(box=None, show_header=False)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_column()
    for title, describe in _ROWS.items():
        values = [entry for entry in ranks_by(report.ranks, describe).items() if entry[0]]
        for number, (value, ranks) in enumerate(values[:8]):
            who = name_ranks(ranks) if len(values) > 1 else ""
            table.add_row(_text("" if number else title), _text(value), _text(who))
    for ranks in report.hosts()[:8]:
        if checked := [rank for rank in ranks if rank in report.peer_access and len(ranks) > 1]:
            pairs = sum(len(report.peer_access[rank]) for rank in checked) // 2
            every = len(checked) * (len(checked) - 1) // 2
            words = f"test data passes between {pairs} of {count(every, 'pair')} of ranks"
            table.add_row(_text("peer access"), _text(words), _text(name_ranks(checked)))
    if group := report.group:
        words = (
            f"{count(group['size'], 'rank')} formed in {group['start_seconds']:.2f} s, with "
            f"{count(group['profile_rules'], 'tuned rule')}; an allreduce was "
            f"{'right' if group['right'] else 'wrong'}"
        )
        table.add_row(_text("group"), _text(words))
    return table


def _hosts(report: Report) -> Table:
    table = Table("host", "ranks", "address", box=None)
    for title in ("sends", "receives", "latency", ""):
        table.add_column(title, justify="right")
    working = [link for link in report.links if not link.error]
    for ranks in report.hosts():
        facts = report.ranks[ranks[0]]
        out = [link for link in working if link.source in ranks]
        back = [link.bytes_per_second for link in working if link.target in ranks]
        figures = ["-"] * 3
        if out:
            figures = [
                rate_text(statistics.median(link.bytes_per_second for link in out)),
                rate_text(statistics.median(back)),
                latency_text(statistics.median(link.latency for link in out)),
            ]
        address = " ".join(facts["usable_interfaces"][0]) if facts["usable_interfaces"] else "-"
        slow = not set(ranks).isdisjoint(report.slow_hosts)
        cells = [facts["name"], spans(ranks), address, *figures, "SLOW" * slow]
        table.add_row(*(_text(cell, "red" * slow) for cell in cells))
    return table


def _calls(trials: list[Trial]) -> Table:
    sizes = sorted({trial.bytes for trial in trials})
    table = Table(f"{trials[0].memory} memory", box=None)
    for size in sizes:
        table.add_column(format_bytes(size), justify="right")
    table.add_column("also checked with")
    for name in dict.fromkeys(trial.name for trial in trials):
        own = [trial for trial in trials if trial.name == name]
        cells = [_outcome([trial for trial in own if trial.bytes == size]) for size in sizes]
        others = _listed(trial.algorithm for trial in own if trial.algorithm != "auto")
        table.add_row(_text(name), *cells, _text(others))
    return table


def _orders(trials: list[Trial]) -> Table:
    table = Table("groups at once", box=None)
    memories = list(dict.fromkeys(trial.memory for trial in trials))
    for memory in memories:
        table.add_column(memory, justify="right")
    for name in dict.fromkeys(trial.name for trial in trials):
        rows = ([t for t in trials if (t.name, t.memory) == (name, memory)] for memory in memories)
        table.add_row(_text(name), *map(_outcome, rows))
    return table


def _outcome(trials: list[Trial]) -> Text:
    """The time of the first, which is ACCL's own choice, if all were right."""
    if any(trial.wrong for trial in trials):
        return _text("WRONG", "red")
    return _text(latency_text(trials[0].seconds) if trials else "-")


def _matrix(report: Report) -> Table:
    found = {(link.source, link.target): link for link in report.links}
    hosts = sorted({link.source for link in report.links})
    table = Table("from rank", box=None)
    for host in hosts:
        table.add_column(f"to {host}", justify="right")

    def cell(source: int, target: int) -> Text:
        link = found.get((source, target))
        if link is None:
            return _text("-")
        if link.error:
            return _text("FAILS", "red")
        return _text("SLOW " * link.slow + rate_text(link.bytes_per_second), "red" * link.slow)

    for source in hosts:
        table.add_row(_text(source), *(cell(source, target) for target in hosts))
    return table
