"""Writes a sweep out for the native driver. native/job.h says what each field means."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from accl._spawn import netns
from accl.bench.collectives import Trial
from accl.bench.elements import Element, accl_op, factor_of
from accl.bench.options import Options
from accl.bench.patterns import GUARD, PERIOD, POISON, make_rows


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
            paths[-1].write_text("\n".join(map(_token, self._fields(process, patterns, offsets))))
        return paths

    def _fields(
        self, process: int, patterns: Path, offsets: dict[tuple[Element, str], int]
    ) -> Iterator[object]:
        options = self.options
        yield from (self.library, options.collective, process, options.processes, *self.rendezvous)
        yield from (options.iterations, options.seconds, options.warmups, options.repeats)
        yield from (
            options.checks,
            options.graph_launches,
            options.registered,
            PERIOD,
            GUARD,
            POISON,
        )
        yield (self.library == "accl" and options.compression) or "none"
        yield from (self.p2p_transport, options.cublas or "", patterns)

        spaces = [str(netns.path_of(name)) for name in options.netns] or [""]
        yield len(spaces)
        for host, space in enumerate(spaces):
            yield from (space, self.nccl_copies[host] if self.nccl_copies else "")

        ranks = range(process * options.threads, (process + 1) * options.threads)
        first = (options.launch.local_rank if options.launch else process) * options.threads
        yield len(ranks)
        for local, rank in enumerate(ranks, first):
            yield local % self.gpus if self.gpus else -1
            yield from (options.hosts[rank], options.counts_bytes(rank))

        yield len(self.trials)
        for index in self.trials:
            trial = options.trials[index]
            yield from (index, trial.element.name, accl_op(trial.op), trial.root, trial.in_place)
            yield from (offsets[trial.element, trial.op], len(ranks))
            for rank in ranks:
                yield from _layout_fields(trial, rank)


def _layout_fields(trial: Trial, rank: int) -> Iterator[object]:
    layout = trial.layout(rank)
    yield factor_of(rank) if trial.op == "mulsum" else 1
    yield from (layout.input_offset, layout.input_count, layout.output_offset, layout.output_count)
    yield trial.extent(layout)
    for counts in (layout.send_counts, layout.receive_counts):
        yield from (len(counts), *counts)
    yield len(layout.expected)
    for segment in layout.expected:
        yield from segment


def _token(value: object) -> str:
    if isinstance(value, str | Path):
        return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
    return str(int(value) if isinstance(value, bool) else value)
