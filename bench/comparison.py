"""ACCL beside its peers and the physical limits, as a table of comments and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from accl._text import aligned
from accl.bench import table
from accl.bench.elements import sent_as
from accl.bench.limits import Pcie, WireBytes, least_memory_seconds, least_wire_bytes
from accl.bench.options import HALVES, Options
from accl.bench.results import Run
from accl.bench.table import text_of

FORMAT, VERSION = "accl bench", 1


@dataclass
class Comparison:
    options: Options
    runs: Sequence[Run]  # ACCL's comes first.
    pcie: Pcie | None
    links: Sequence[int]  # The GPU of each rank of this machine.
    copy_rate: float | None = None  # Within the one memory that all ranks use.

    def lines(self) -> Iterator[str]:
        """All are comments, so that a parser of the standard table passes over them."""
        if len(self.runs) == 1 and not (self.pcie or self.options.netns):
            return
        yield "#"
        yield "# Times in us. A ratio is the peer's time over ACCL's: above 1, ACCL is faster."
        for run in self.runs[1:]:
            setting = " ".join(f"{name}={value}" for name, value in run.setting.items())
            facts = [run.version, setting or "default settings", *run.notes]
            facts += [f"{run.wrong} WRONG values"] if run.wrong else []
            facts += [f"FAILED: {run.failure}"] if run.failure else []
            yield f"#   {self._label(run)}: {'; '.join(filter(None, facts))}"
        if pcie := self.pcie:
            yield (
                f"#   pcie: {pcie.to_host / 1e9:.1f} GB/s to the host, {pcie.to_gpu / 1e9:.1f} to "
                f"the GPU, {pcie.both_ways / 1e9:.1f} each way at once; % is the limit over ACCL"
            )
            if not self.options.no_peer_access:
                yield "#         it holds for data that crosses the host; peer access can beat it"
        if self.copy_rate:
            yield f"#   memory: copies at {self.copy_rate / 1e9:.1f} GB/s; % is the limit over ACCL"
        if rate := self.options.wire_rate:
            yield f"#   wire: {rate * 8e-9:g} Gbit/s a host; % is the limit over the library's time"
        if self.options.netns:
            yield "#   sent: bytes on the hosts' interfaces over the least possible"
        if self.options.cublas:
            yield "#   matmul: the share of its speed that a matrix product keeps beside the calls"
        places = range(len(self.options.trials))
        rows = [self._cells(i) for half in HALVES for i in places if self._half(i) == half]
        cells = [list(rows[0]), *([row[title] for title in rows[0]] for row in rows)]
        yield from (f"# {line}" for line in aligned(cells, right=range(len(cells[0]))))

    def as_json(self) -> dict[str, Any]:
        options, ours = self.options, self.runs[0]
        results = []
        for places in table.rows(options):
            trial = options.trials[min(places.values())]
            results.append(
                {"size": trial.bytes, "count": trial.count, "type": trial.element.label}
                | {"redop": trial.op, "root": trial.root}
                | {half: self._entry(ours, places.get(half, -1)) for half in HALVES}
            )
        shown = ("collective", "ranks", "threads", "device", "api", "warmups", "repeats", "checks")
        shown_too = (
            "graph_launches",
            "grouped",
            "streams",
            "no_peer_access",
            "registered",
            "netns",
            "wire_rate",
        )
        return {
            "format": FORMAT,
            "version": VERSION,
            "config": {
                name: getattr(options, name) for name in (*shown, *shown_too, "compression")
            },
            "runs": {
                self._label(run): {
                    name: getattr(run, name)
                    for name in ("library", "version", "setting", "notes", "wrong", "failure")
                }
                for run in self.runs
            },
            "pcie": self.pcie and asdict(self.pcie),
            "copy_rate": self.copy_rate,
            "results": results,
            "out_of_bounds": {"count": ours.wrong, "okay": not (ours.wrong or ours.failure)},
            "average_bus_bandwidth": {"bandwidth": table.average_bus_bandwidth(options, ours)},
        }

    def _entry(self, run: Run, index: int) -> dict[str, Any] | None:
        if not (result := run.results.get(index)):
            return None
        algorithm, bus = table.bandwidths(self.options.trials[index], result)
        entry: dict[str, Any] = {
            "time": result.seconds * 1e6,
            "alg_bw": algorithm,
            "bus_bw": bus,
            "nwrong": result.wrong if self.options.checks else None,
            "iterations": result.iterations,
            "repeats": [seconds * 1e6 for seconds in result.repeats],
            "sent_over_least": self._sent(run, index),
            "matmul_share": result.matmul,
        }
        if run is self.runs[0]:
            limits = self._limits(index, run)
            entry |= {f"{name}_limit": time and time * 1e6 for name, time in limits.items()}
            entry["peers"] = {self._label(peer): self._entry(peer, index) for peer in self.runs[1:]}
        else:
            entry["ratio"] = _over(self._time(run, index), self._time(self.runs[0], index))
        return entry

    def _cells(self, index: int) -> dict[str, str]:
        trial, ours = self.options.trials[index], self._time(self.runs[0], index)
        cells = {"size": str(trial.bytes), "type": trial.element.label, "redop": trial.op}
        cells |= {"root": str(trial.root), "place": trial.half.partition("_")[0]}
        quickest = {}
        for library in dict.fromkeys(run.library for run in self.runs):
            runs = [run for run in self.runs if run.library == library]
            for run in runs:
                wrong = index in run.results and run.results[index].wrong
                cells[self._label(run)] = "wrong" if wrong else _micro(self._time(run, index))
            best = quickest[library] = min(runs, key=lambda run: self._time(run, index) or 1e300)
            if library != "accl":
                first = _over(self._time(runs[0], index), ours)
                cells[f"{self._label(runs[0])}/accl"] = text_of(first, "{:.2f}")
            if len(runs) > 1:
                cells[f"best-{library}/accl"] = text_of(
                    _over(self._time(best, index), ours), "{:.2f}"
                )
        for name, limit in self._limits(index, self.runs[0]).items():
            cells[name] = _micro(limit)
            # A peer with peer access does not cross PCIe, so only the wire bounds all libraries.
            for library in quickest if name == "wire" else ["accl"]:
                run = quickest[library]
                share = _over(self._limits(index, run)[name], self._time(run, index))
                cells[f"{library}%{name}"] = text_of(share, "{:.1%}")
        if self.options.netns:
            for library, run in quickest.items():
                cells[f"{library}-sent"] = text_of(self._sent(run, index), "{:.3f}")
        for run in self.runs if self.options.cublas else ():
            share = run.results[index].matmul if index in run.results else None
            cells[f"{self._label(run)}-matmul"] = text_of(share, "{:.1%}")
        return cells

    def _limits(self, index: int, run: Run) -> dict[str, float | None]:
        trial = self.options.trials[index]
        limits: dict[str, float | None] = {}
        if self.pcie:
            limits["pcie"] = self.pcie.least_seconds(trial, self.links)
        if self.copy_rate:
            limits["memory"] = least_memory_seconds(trial, self.copy_rate)
        if rate := self.options.wire_rate:
            limits["wire"] = self._wire_bytes(index, run).busiest / rate
        return limits

    def _wire_bytes(self, index: int, run: Run) -> WireBytes:
        least = least_wire_bytes(self.options.trials[index], self.options.hosts)
        if self.options.compression and run.library == "accl":
            share = sent_as(self.options.compression).size / 4
            return WireBytes(least.total * share, least.busiest * share)
        return least

    def _sent(self, run: Run, index: int) -> float | None:
        least = self._wire_bytes(index, run).total
        return _over(run.results[index].sent if index in run.results else None, least)

    def _time(self, run: Run, index: int) -> float | None:
        """None for a wrong result too: its time is no result."""
        result = run.results.get(index)
        return result.seconds if result and not result.wrong else None

    def _half(self, index: int) -> str:
        return self.options.trials[index].half

    def _label(self, run: Run) -> str:
        same = [id(other) for other in self.runs if other.library == run.library]
        return run.library + (f".{same.index(id(run)) + 1}" if len(same) > 1 else "")


def _over(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def _micro(seconds: float | None) -> str:
    return "-" if seconds is None else table.fit(seconds * 1e6, 7)
