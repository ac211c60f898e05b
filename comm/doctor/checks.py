"""Reads the ranks' facts, and says what to change."""

import difflib
import re
from collections.abc import Callable, Iterator
from typing import Any

from accl._ranks import name_ranks, ranks_by
from accl.doctor.report import Facts, Report

# Besides those that start-up compares, these fail or hang a job if they differ.
_MUST_AGREE = ("ACCL_ENABLE", "ACCL_PORT_RANGE")
_SECRETS = ("ACCL_SECRET", "ACCL_SECRET_FILE")
_MAY_DIFFER = (
    "NCCL_HOSTID",
    "ACCL_MACHINE",
    "ACCL_CACHE_DIR",
    "ACCL_LOG",
    "NCCL_DEBUG",
    "ACCL_ADVERTISE",
    *_SECRETS,
)
_LEAST_DESCRIPTORS = 1024


def shared_names(facts: Facts) -> list[str]:
    """The settings that start-up compares."""
    return re.findall(r"(?:^| )([A-Z][A-Z0-9_]*)=", facts["shared_settings"])


def release(facts: Facts) -> str:
    return f"{facts['versions']['ACCL']} (protocol {facts['protocol']})"


def check_all(report: Report) -> None:
    for check in (
        _versions,
        _settings,
        _adapter,
        _limits,
        _cores,
        _gpus,
        _network,
        _trust,
        _profile,
    ):
        check(report)


def _each(report: Report, key: Callable[[Facts], Any]) -> Iterator[tuple[Any, list[int]]]:
    """Each true value of `key`, with the ranks that have it."""
    return ((value, ranks) for value, ranks in ranks_by(report.ranks, key).items() if value)


def _compare(
    report: Report, topic: str, what: str, key: Callable[[Facts], Any], must: bool, remedy: str
) -> None:
    groups = ranks_by(report.ranks, key)
    if len(groups) < 2:
        return
    parts = [f"{value or 'none'} on {name_ranks(ranks)}" for value, ranks in groups.items()]
    odd = [rank for ranks in list(groups.values())[1:] for rank in ranks]
    message = f"{what} differs between ranks: {'; '.join(parts[:6])}"
    (report.problem if must else report.advise)(topic, odd, message, remedy)


def _version(name: str) -> Callable[[Facts], Any]:
    return lambda facts: facts["versions"].get(name)


def _setting(name: str) -> Callable[[Facts], Any]:
    return lambda facts: facts["settings"].get(name)


def _versions(report: Report) -> None:
    remedy = "Install the same version on every host."
    _compare(report, "versions", "ACCL", release, True, f"{remedy} No group forms until then.")
    for name in ("torch", "Python", "driver"):
        _compare(report, "versions", name, _version(name), False, remedy)


def _settings(report: Report) -> None:
    everyone = report.ranks.values()
    known = sorted({name for facts in everyone for name in facts["settings"]})
    shared = {name for facts in everyone for name in shared_names(facts)}
    for name in known:
        if name in _MAY_DIFFER or not all(name in facts["settings"] for facts in everyone):
            continue
        must = name in shared or name in _MUST_AGREE
        remedy = f"Set {name} alike for all ranks" + ("." if must else ", unless this is meant.")
        _compare(report, "settings", name, _setting(name), must, remedy)
    for errors, ranks in _each(report, lambda facts: tuple(facts["bad_settings"].items())):
        for name, error in errors:
            report.problem("settings", ranks, error, f"Correct {name}, or unset it.")
    for names, ranks in _each(report, lambda facts: tuple(facts["unknown_settings"])):
        for name in names:
            close = difflib.get_close_matches(name, known, 1, 0.75)
            remedy = f"Rename it to {close[0]}, or unset it." if close else "Unset it."
            report.advise("settings", ranks, f"{name} is not a setting, and is ignored", remedy)


def _adapter(report: Report) -> None:
    for adapter, ranks in _each(report, lambda facts: tuple((facts["adapter"] or {}).values())):
        state, detail = adapter
        if state == "broken":
            remedy = "Fix that, and run `accl build-torch`. Without torch, pass --no-torch."
            report.problem("torch", ranks, f"the torch adapter cannot be used: {detail}", remedy)
        elif state == "buildable":
            message = "the torch adapter is not built yet, which delays the first job"
            report.advise("torch", ranks, message, "Run `accl build-torch`.")


def _limits(report: Report) -> None:
    # A rank may need a connection each way to every other, beside its data connections.
    wanted = max(_LEAST_DESCRIPTORS, 512 + 2 * report.size)
    for limit, ranks in _each(report, lambda facts: facts["descriptors"]):
        if limit < wanted:
            message = f"a rank may open {limit} descriptors, and may need {wanted}"
            report.problem("limits", ranks, message, f"Run `ulimit -n {4 * wanted}` first.")
    ranks = [
        rank
        for rank, facts in report.ranks.items()
        if facts["rdma_devices"] and facts["locked_memory"] is not None
        if facts["locked_memory"] < 1 << 30 and facts["settings"]["NCCL_IB_DISABLE"] != "1"
    ]
    if ranks:
        least = min(report.ranks[rank]["locked_memory"] for rank in ranks)
        report.advise(
            "limits",
            ranks,
            f"locked memory is limited to {least >> 10} KiB, and RDMA must lock its buffers",
            "Run `ulimit -l unlimited` first, or give the container IPC_LOCK.",
        )


def _cores(report: Report) -> None:
    crowded, least = [], 1.0
    for ranks in ranks_by(report.ranks, lambda facts: facts["machine"]).values():
        on_machine = {rank: report.ranks[rank] for rank in ranks}
        for cpus, sharers in ranks_by(on_machine, lambda facts: tuple(facts["cpus"])).items():
            # A quota is one container's, which a host name stands for.
            for alike in ranks_by(
                {r: on_machine[r] for r in sharers}, lambda f: f["name"]
            ).values():
                quota = on_machine[alike[0]]["cpu_quota"] or len(cpus)
                share = min(len(cpus) / len(sharers), quota / len(alike))
                if share < 1:
                    crowded += alike
                    least = min(least, share)
    if crowded:
        report.advise(
            "limits",
            crowded,
            f"a rank has as little as {least:.2g} of a core, which slows every call",
            "Give each rank two cores or more: see the launcher's binding and the CPU quota.",
        )


def _gpus(report: Report) -> None:
    for _, ranks in _each(report, lambda facts: bool(facts["gpus"]) and not facts["build"]["cuda"]):
        message = "there are GPUs, but ACCL was built without nvcc, for host memory only"
        report.problem("gpus", ranks, message, "Put nvcc on PATH, and install ACCL again.")
    for driver, ranks in _each(report, _version("driver")):
        if driver.startswith("unusable"):
            remedy = "See whether nvidia-smi runs. After an update of the driver, reboot."
            report.problem("gpus", ranks, f"the NVIDIA driver is {driver}", remedy)
    for notes, ranks in _each(report, lambda facts: tuple(facts["gpu_notes"])):
        for note in notes:
            report.advise("gpus", ranks, note.rstrip("."), "Compare `accl topo` with the machine.")

    def models(facts: Facts) -> str:
        names = [gpu["name"] for gpu in facts["gpus"]]
        return ", ".join(f"{names.count(name)} x {name}" for name in sorted(set(names)))

    remedy = "If the hosts should be alike, see nvidia-smi and CUDA_VISIBLE_DEVICES there."
    _compare(report, "gpus", "the set of GPUs", models, False, remedy)


def _network(report: Report) -> None:
    for why, ranks in _each(report, lambda facts: facts["no_network"]):
        if "OpenSSL" not in why:
            report.problem("network", ranks, why, "Widen ACCL_PORT_RANGE, or free its ports.")
        else:
            add = report.problem if len(report.hosts()) > 1 else report.advise
            add("network", ranks, why.rpartition("; ")[0], "Install libssl3 or openssl-libs.")
    if len(report.hosts()) == 1:
        return
    machines = len({facts["machine"] for facts in report.ranks.values()})

    def lacks_interface(facts: Facts) -> str:
        usable = {name for name, _ in facts["usable_interfaces"]}
        if usable and (machines == 1 or usable != {"lo"}):
            return ""
        return ", ".join(sorted({name for name, _ in facts["working_interfaces"]})) or "none"

    for working, ranks in _each(report, lacks_interface):
        report.problem(
            "network",
            ranks,
            f"no interface that leads to other hosts may be used; those that are up: {working}",
            "Correct NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY, or unset them.",
        )
    any_rdma = any(facts["transport"].startswith("RDMA") for facts in report.ranks.values())
    for why, ranks in _each(report, lambda facts: facts["no_rdma"]):
        first = report.ranks[ranks[0]]
        message = f"RDMA is not used, because the host {why}"
        if first["settings"]["ACCL_TRANSPORT"] == "rdma":
            report.problem("network", ranks, message, "Fix that, or unset ACCL_TRANSPORT.")
        elif any_rdma or first["rdma_devices"]:
            report.advise("network", ranks, message, "Fix that, or put up with TCP there.")


def _trust(report: Report) -> None:
    def is_open(facts: Facts) -> bool:
        is_networked = any(name != "lo" for name, _ in facts["usable_interfaces"])
        # Open MPI 4's own key does not count: torch's groups meet through torch's open store.
        has_secret = any(map(facts["settings"].get, _SECRETS))
        return is_networked and not has_secret

    if len(report.hosts()) == 1 or report.launcher == "none":
        return
    for _, ranks in _each(report, is_open):
        report.advise(
            "trust",
            ranks,
            f"the job spans hosts and {report.launcher} offers no secret that covers all its "
            "groups, so whoever can reach its ports as it starts may join it",
            "Run `openssl rand -hex 32 > FILE` once, copy FILE to every host, and set "
            "ACCL_SECRET_FILE=FILE on every rank (with -x under Open MPI). That also encrypts the "
            "traffic, and so rules out RDMA, unless you set ACCL_ENCRYPT=0.",
        )


def _profile(report: Report) -> None:
    for profile, ranks in _each(report, lambda facts: tuple((facts["profile"] or {}).values())):
        path, _, error = profile
        if error:
            message = f"the profile {path} is ignored, because it {error}"
            report.advise("profile", ranks, message, "Run `accl tune` again, or delete the file.")
