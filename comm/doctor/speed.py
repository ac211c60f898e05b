"""Reads the times of calls, and says where ACCL does less well than it could."""

from accl.doctor.report import Report, Trial, rate_text
from accl.sizes import format_bytes

# Less than these is noise between trials of one algorithm.
_SLOWER = 1.5
_LEAST_LOSS_SECONDS = 50e-6
_LEAST_SHARE_OF_LINK = 0.5
_LEAST_BYTES_TO_FILL_LINK = 4 << 20


def judge(report: Report) -> None:
    for memory in dict.fromkeys(trial.memory for trial in report.calls):
        trials = [trial for trial in report.calls if trial.memory == memory and not trial.wrong]
        _compare_algorithms(report, trials)
        _compare_with_links(report, trials)


def _compare_algorithms(report: Report, trials: list[Trial]) -> None:
    behind = []
    for chosen in trials:
        if chosen.algorithm == "auto":
            alike = [one for one in trials if (one.name, one.bytes) == (chosen.name, chosen.bytes)]
            best = min(alike, key=lambda one: one.seconds)
            if chosen.seconds > _SLOWER * best.seconds + _LEAST_LOSS_SECONDS:
                behind.append((chosen.seconds / best.seconds, best))
    if behind:
        ratio, best = max(behind, key=lambda pair: pair[0])
        others = f", and {len(behind) - 1} more calls gain too" * (len(behind) > 1)
        message = (
            f"{best.name} of {format_bytes(best.bytes)} in {best.memory} memory was {ratio:.1f} "
            f"times as quick with {best.algorithm} as with ACCL's choice{others}"
        )
        report.advise("speed", [], message, "If the machine was idle, run `accl tune`.")


def _compare_with_links(report: Report, trials: list[Trial]) -> None:
    sums = [one for one in trials if (one.name, one.algorithm) == ("all_reduce", "auto")]
    rates = [link.bytes_per_second for link in report.links if not link.error]
    if not sums or not rates or sums[-1].bytes < _LEAST_BYTES_TO_FILL_LINK:
        return
    hosts, largest = len(report.hosts()), sums[-1]
    rate = 2 * (hosts - 1) / hosts * largest.bytes / largest.seconds  # What each host must send.
    if rate < _LEAST_SHARE_OF_LINK * min(rates):
        message = (
            f"all_reduce of {format_bytes(largest.bytes)} in {largest.memory} memory sends "
            f"{rate_text(rate)} from each host, where the slowest link has {rate_text(min(rates))}"
        )
        report.advise("speed", [], message, "See that each rank has a core, and run `accl tune`.")
