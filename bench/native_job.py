"""Writes a sweep out for the native driver. native/job.h says what each field means."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from accl._spawn import netns
from accl.bench.collectives import Trial
from accl.bench.elements import Element, accl_op, factor_of
from accl.bench.options import Options
from accl.bench.patterns import GUARD, PERIOD, POISON, make_rows

_AS_IN_OPTIONS = (
    "processes iterations seconds warmups repeats checks graph_launches grouped streams registered"
)


@dataclass(frozen=True)
class Job:
    options: Options
    library: str
    trials: Sequence[int]  # Places in options.trials.
    rendezvous: tuple[str, str, int]  # A name for the run, and the first process's host and port.
    gpus: int  # How many are visible. None are used if 0.
    nccl_copies: Sequence[Path] = ()
    p2p_transport: int = 0

    def write(self, folder: Path, processes: Iterable[int]) -> list[Path]:
        """Writes a file for each process."""
        patterns = folder / "patterns"
        offsets: dict[tuple[Element, str], int] = {}
        with patterns.open("wb") as file:
            for trial in self.options.trials:
                if (trial.element, trial.op) not in offsets:
                    offsets[trial.element, trial.op] = file.tell()
                    file.write(make_rows(trial.pattern, trial.op, trial.ranks).tobytes())
        paths = []
        for process in processes:
            paths.append(folder / f"job{process}")
            lines = self._lines(process, patterns, offsets)
            paths[-1].write_text("\n".join(map(json.dumps, lines)))
        return paths

    def _lines(
        self, process: int, patterns: Path, offsets: dict[tuple[Element, str], int]
    ) -> Iterator[dict[str, object]]:
        options = self.options
        ranks = range(process * options.threads, (process + 1) * options.threads)
        first = (options.launch.local_rank if options.launch else process) * options.threads
        spaces = [str(netns.path_of(name)) for name in options.netns] or [""]
        yield {
            **{name: getattr(options, name) for name in _AS_IN_OPTIONS.split()},
            **dict(zip(("rendezvous", "address", "port"), self.rendezvous, strict=True)),
            "library": self.library,
            "call": options.collective,
            "process": process,
            "period": PERIOD,
            "guard": GUARD,
            "poison": POISON,
            "compression": (self.library == "accl" and options.compression) or "none",
            "p2p_transport": self.p2p_transport,
            "cublas": options.cublas or "",
            "patterns": str(patterns),
            "hosts": [
                {"netns": space, "nccl": str(self.nccl_copies[host]) if self.nccl_copies else ""}
                for host, space in enumerate(spaces)
            ],
            "placements": [
                {
                    "gpu": local % self.gpus if self.gpus else -1,
                    "host": options.hosts[rank],
                    "counts_bytes": options.counts_bytes(rank),
                }
                for local, rank in enumerate(ranks, first)
            ],
        }
        for index in self.trials:
            trial = options.trials[index]
            yield {
                "index": index,
                "type": trial.element.name,
                "op": accl_op(trial.op),
                "root": trial.root,
                "in_place": trial.in_place,
                "pattern_offset": offsets[trial.element, trial.op],
                "layouts": [_layout(trial, rank) for rank in ranks],
            }


def _layout(trial: Trial, rank: int) -> dict[str, object]:
    layout = trial.layout(rank)
    return vars(layout) | {
        "factor": factor_of(rank) if trial.op == "mulsum" else 1,
        "extent": trial.extent(layout),
        "expected": [
            {"row": row, "phase": phase, "count": count} for row, phase, count in layout.expected
        ],
    }
