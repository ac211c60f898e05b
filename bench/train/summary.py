"""Works the runs' steps and losses into the figures that the table, the plot and the JSON show."""

import math
from typing import Any

from accl.bench.train.catalog import MODELS
from accl.bench.train.options import Case, Options
from accl.bench.train.runs import Outcome, Run

FORMAT, VERSION = "accl bench train", 1
# Backends sum in different orders and GPU kernels need not repeat, and training amplifies both.
SAME_LOSS = 0.01
# Compiled BERT may draw other dropout masks, and those move its loss as another seed would.
SAME_LOSS_WITH_OTHER_MASKS = 0.1

Summary = dict[str, Any]
Row = dict[str, Any]


def summarize(options: Options, runs: list[Run]) -> Summary:
    shown = ("ranks", "device", "precision", "batch", "steps", "warmups", "seed", "shard")
    results = [
        _result(options, runs, case)
        for case in options.cases
        if any(case in run.outcomes for run in runs[1:])
    ]
    faults = [row["fault"] for result in results for row in result["runs"].values()]
    return {
        "format": FORMAT,
        "version": VERSION,
        "config": {name: getattr(options, name) for name in (*shown, "netns", "wire_rate")},
        "runs": {
            run.name: {"backend": run.backend, "role": run.role, "setting": run.setting}
            | run.facts
            | {"failure": run.failure}
            for run in runs
        },
        "results": results,
        "okay": not (any(faults) or any(run.failure for run in runs)),
    }


def _result(options: Options, runs: list[Run], case: Case) -> Row:
    compute, ours = runs[0].outcomes.get(case), runs[1].outcomes.get(case)
    done = [run for run in runs[1:] if case in run.outcomes]
    # Losses are held against those of a run that loses nothing, and a peer's if there is one.
    reference = min(done, key=lambda run: (run.is_lossy, bool(run.parts), run.backend == "accl"))
    rows = {}
    for run in done:
        outcome = run.outcomes[case]
        # A run that changes the compute has no step without communication to be held against.
        rows[run.name] = _speed(options, outcome, None if run.parts else compute, ours)
        rows[run.name] |= _soundness(outcome, reference.outcomes[case], _allowed_gap(run, case))
    return {
        "model": case.model,
        "parallel": case.strategy,
        "parameters": reference.outcomes[case].parameters,
        "extent": options.extent(case.model),
        "alone_seconds": compute and compute.alone,
        "compute_seconds": compute and compute.seconds,
        "compute_phases": compute and compute.phases,
        "loss_reference": reference.name,
        "runs": rows,
    }


def _speed(
    options: Options, outcome: Outcome, compute: Outcome | None, ours: Outcome | None
) -> Row:
    seconds, rate = outcome.seconds, options.wire_rate
    return {
        "samples_per_second": options.batch * options.ranks / seconds,
        "step_seconds": seconds,
        "exposed_seconds": compute and seconds - compute.seconds,
        "efficiency": compute and compute.alone and compute.alone / seconds,
        "ratio": ours and seconds / ours.seconds,
        "sent_bytes": outcome.sent if options.netns else None,
        "wire_busy": rate and outcome.sent / rate / seconds,
        "tuned": outcome.tuned,
        "notes": outcome.notes,
        "peak_bytes": outcome.peak_bytes,
        "phases": outcome.phases,
        "steps": outcome.steps,
    }


def _allowed_gap(run: Run, case: Case) -> float:
    compiles = any(part.startswith("compile") for part in run.parts)
    if run.is_lossy:
        return math.inf
    return (
        SAME_LOSS_WITH_OTHER_MASKS
        if compiles and MODELS[case.model].family == "bert"
        else SAME_LOSS
    )


def _soundness(outcome: Outcome, reference: Outcome, allowed_gap: float) -> Row:
    # A run that tunes itself takes more steps before it is timed.
    pairs = list(zip(outcome.losses, reference.losses, strict=False))
    gaps = [abs(own - theirs) / max(abs(theirs), 1e-6) for own, theirs in pairs]
    gap = max(filter(math.isfinite, gaps), default=None)
    fault = None
    if not all(map(math.isfinite, outcome.losses)):
        fault = "the loss is not finite"
    elif not outcome.copies_agree:
        fault = "ranks ended with different weights"
    elif gap and gap > allowed_gap:
        fault = "the loss differs"
    return {
        "losses": [_finite(loss) for loss in outcome.losses],
        "loss": _finite(pairs[-1][0]),
        "loss_gap": gap,
        "fault": fault,
    }


def _finite(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
