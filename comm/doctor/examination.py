"""Rank 0's part: asks the ranks for each check in turn, and fills the report."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from accl._ranks import name_ranks, ranks_by
from accl.doctor import checks, links, orders, patterns, speed
from accl.doctor.control import FORMAT, Coordinator, Message
from accl.doctor.report import Link, Report, Trial
from accl.sizes import format_bytes

_TRIAL_SECONDS = 0.25  # For each way of a link.
_LEAST_ROUNDS = 3
_LINK_TIMEOUT = 5.0
_MOST_REFUSALS = 8
_SEND_US = "Send us the file that this run writes. "
_REMEDIES = {
    "results": _SEND_US + "Until then, try NCCL_P2P_DISABLE=1 or another ACCL_ALGO.",
    "order": _SEND_US + "Until then, have all ranks call their groups in one order.",
}


@dataclass
class Examination:
    report: Report
    coordinator: Coordinator
    wait: float
    seconds: float
    with_torch: bool
    _members: list[int] = field(default_factory=list)

    async def run(self) -> None:
        self._check_arrivals()
        await self._gather_facts()
        if not self.report.ranks:
            return
        checks.check_all(self.report)
        members = self._members = await self._make_alike()
        await self._form_group(members)
        hosts = [[rank for rank in host if rank in members] for host in self.report.hosts()]
        await self._check_gpus([host for host in hosts if host])
        await self._measure_links([host[0] for host in hosts if host])

    async def run_calls(self, on_step: Callable[[str], None]) -> None:
        """What --full adds to run(). It tells `on_step` what it is about to check."""
        if self.report.group is None:
            return
        members = [rank for rank in self._members if rank in self.coordinator.by_rank]
        places: dict[Literal["host", "cuda"], Mapping[int, Message]] = {
            "host": {rank: {"device": None} for rank in members},
            "cuda": self._devices(members),
        }
        for memory, devices in places.items():
            if len(devices) < 2:
                continue
            for name in patterns.CALLS:
                on_step(f"{name} in {memory} memory")
                task = {"do": "call", "name": name, "seconds": self.seconds / 2}
                if not await self._try(task, "results", memory, devices, self.report.calls):
                    break  # The others would mostly fail too, each after the timeout.
            for name in orders.CASES:
                on_step(f"{name}, in {memory} memory")
                task = {"do": "order", "name": name}
                await self._try(task, "order", memory, devices, self.report.orders)
        speed.judge(self.report)

    async def _try(
        self,
        task: Message,
        topic: str,
        memory: Literal["host", "cuda"],
        devices: Mapping[int, Message],
        trials: list[Trial],
    ) -> bool:
        """Adds to `trials` those that every rank ended. False if any did not."""
        members, name = sorted(devices), task["name"]
        answers = await self._together({**task, "timeout": self.wait}, [members], devices)
        self._pass_on(answers, topic)
        rows_by_rank = [answers.get(rank, {}).get("rows", []) for rank in members]
        for rows in zip(*rows_by_rank, strict=False):
            seconds, wrong = max(row["seconds"] for row in rows), sum(row["wrong"] for row in rows)
            trial = Trial(name, memory, **rows[0] | {"seconds": seconds, "wrong": wrong})
            trials.append(trial)
            if wrong:
                how = f" of {format_bytes(trial.bytes)} by {trial.algorithm}" * bool(trial.bytes)
                message = f"{name}{how} in {memory} memory gave {wrong} wrong elements"
                ranks = [rank for rank, row in zip(members, rows, strict=True) if row["wrong"]]
                self.report.problem("results", ranks, message, _REMEDIES["results"])
        for answer in answers.values():
            if "error" in answer:
                answer["error"] = f"{name} in {memory} memory failed: {answer['error']}"
        failed = self._report_failure(answers, members, topic, _REMEDIES[topic])
        return not failed and set(members) <= answers.keys()

    def _check_arrivals(self) -> None:
        report = self.report
        greetings = {rank: client.greeting for rank, client in self.coordinator.by_rank.items()}
        sizes = ranks_by(greetings, lambda greeting: greeting["size"])
        report.size = next(iter(sizes), report.size)
        if len(sizes) > 1:
            listed = "; ".join(f"{size} on {name_ranks(ranks)}" for size, ranks in sizes.items())
            odd = set(greetings) - set(sizes[report.size])
            remedy = "Give every host the same --nnodes and --nproc-per-node, or WORLD_SIZE."
            report.problem("ranks", odd, f"the world size differs between ranks: {listed}", remedy)
        for client in self.coordinator.clients:
            again = client.greeting
            if (first := greetings[again["rank"]]) is not again:
                where = " and ".join(f"host {g['name']}, pid {g['pid']}" for g in (first, again))
                message = f"rank {again['rank']} was started twice: on {where}"
                report.problem("ranks", [again["rank"]], message, "Check RANK and --node-rank.")
        if missing := sorted(set(range(report.size)) - set(greetings)):
            report.problem(
                "ranks",
                missing,
                f"{name_ranks(missing)} did not arrive within {self.wait:g} s",
                "See that host's own output. Check that it started, that it has the same "
                "MASTER_ADDR and MASTER_PORT, and that no firewall is in the way.",
            )
            for address, why in list(self.coordinator.refusals.items())[:_MOST_REFUSALS]:
                message = f"a caller at {address} was refused, because it {why}"
                remedy = "Give all ranks the same ACCL_SECRET, and the same version of ACCL."
                report.problem("ranks", missing, message, remedy)
        for rank, greeting in greetings.items():
            if greeting["format"] != FORMAT:
                del self.coordinator.by_rank[rank]
                message = f"rank {rank} runs ACCL {greeting['version']}, whose doctor is different"
                report.problem("versions", [rank], message, "Install the same version everywhere.")

    async def _ask(self, tasks: Mapping[int, Message], seconds: float) -> dict[int, Message]:
        asked = set(tasks) & set(self.coordinator.by_rank)
        answers = await self.coordinator.ask(tasks, seconds)
        if silent := asked - set(answers):
            step = tasks[min(silent)]["do"]
            self.report.problem(
                "ranks",
                silent,
                f'{name_ranks(silent)} died or hung in the check "{step}"',
                "See that host's output, dmesg and nvidia-smi. If it is only slow, raise --wait.",
            )
        return answers

    async def _together(
        self, task: Message, groups: Sequence[Sequence[int]], extra: Mapping[int, Message] = {}
    ) -> dict[int, Message]:
        """Has each list of ranks run the task in a group of its own."""
        groups = [
            ranks for ranks in groups if ranks and set(ranks) <= self.coordinator.by_rank.keys()
        ]
        opened = await self._ask({ranks[0]: {"do": "open"} for ranks in groups}, self.wait)
        tasks = {
            rank: {**task, "id": id, "rank": place, "size": len(ranks), **extra.get(rank, {})}
            for ranks in groups
            if (id := opened.get(ranks[0], {}).get("id"))
            for place, rank in enumerate(ranks)
        }
        failed = {rank: answer for rank, answer in opened.items() if "error" in answer}
        # Start-up, a call and closing may each take the timeout.
        seconds = 3 * task["timeout"] + self.wait + 2 * task.get("seconds", 0)
        return {**failed, **await self._ask(tasks, seconds)}

    def _pass_on(self, answers: Mapping[int, Message], topic: str, grave: bool = False) -> None:
        """The core's warnings say what to change themselves."""
        said = {finding.message for finding in self.report.findings}
        for warnings, ranks in ranks_by(answers, lambda one: tuple(one["warnings"])).items():
            for warning in warnings:
                if warning not in said:
                    message, *remedy = warning.rsplit("; ", 1)
                    add = self.report.problem if grave else self.report.advise
                    add(
                        topic,
                        ranks,
                        message,
                        remedy[0] if remedy else "Fix that, if it is not meant.",
                    )

    async def _gather_facts(self) -> None:
        # Importing torch takes seconds, so one rank of each host does.
        local_ranks = {
            rank: one.greeting["local_rank"] for rank, one in self.coordinator.by_rank.items()
        }
        tasks = {
            rank: {"do": "facts", "with_torch": self.with_torch and local_rank == 0}
            for rank, local_rank in local_ranks.items()
        }
        answers = await self._ask(tasks, self.wait + (90 if self.with_torch else 0))
        self._pass_on(answers, "settings")
        for rank, answer in answers.items():
            if "error" in answer:
                message = f"rank {rank} cannot describe itself: {answer['error']}"
                self.report.problem("build", [rank], message, "Run `accl info` on that host.")
            else:
                self.report.ranks[rank] = {"local_rank": local_ranks[rank], **answer["facts"]}

    async def _make_alike(self) -> list[int]:
        """The ranks that can form a group, once they have taken the commonest settings."""
        members = next(iter(ranks_by(self.report.ranks, checks.release).values()))
        alike = {rank: self.report.ranks[rank] for rank in members}
        model = alike[next(iter(ranks_by(alike, lambda f: f["shared_settings"]).values()))[0]]
        settings = {name: model["settings"][name] for name in checks.shared_names(model)}
        task = {"do": "adopt", "settings": settings}
        return sorted(await self._ask(dict.fromkeys(members, task), self.wait))

    def _report_failure(
        self, answers: Mapping[int, Message], members: Sequence[int], topic: str, remedy: str
    ) -> bool:
        failures = [answers[rank] for rank in members if "error" in answers.get(rank, {})]
        if failures:
            first = max(failures, key=lambda answer: bool(answer["ranks"]))
            renumbered = f" (counting within {name_ranks(members)})"
            message = first["error"] + renumbered * (members[-1] != len(members) - 1)
            blamed = [members[place] for place in first["ranks"]] or members
            self.report.problem(topic, blamed, message, remedy)
        return bool(failures)

    async def _form_group(self, members: Sequence[int]) -> None:
        answers = await self._together({"do": "group", "timeout": self.wait}, [members])
        self._pass_on(answers, "group")
        remedy = "Fix the other problems first. Then see NCCL_SOCKET_IFNAME and ACCL_PORT_RANGE."
        if self._report_failure(answers, members, "group", remedy) or not answers:
            return
        if wrong := [rank for rank, answer in answers.items() if not answer["right"]]:
            remedy = "Test that host's memory, and try ACCL_SIMD=portable."
            self.report.problem("group", wrong, "an allreduce gave the wrong sum", remedy)
        self.report.group = {
            "size": len(members),
            "start_seconds": max(answer["start_seconds"] for answer in answers.values()),
            "right": not wrong,
            "profile_rules": max(answer["rules"] for answer in answers.values()),
        }

    def _devices(self, ranks: Sequence[int]) -> dict[int, Message]:
        """The GPU of each of those ranks that can use one."""
        return {
            rank: {"device": facts["local_rank"] % len(facts["gpus"])}
            for rank in ranks
            if (facts := self.report.ranks[rank])["gpus"] and facts["build"]["cuda"]
        }

    async def _check_gpus(self, hosts: Sequence[Sequence[int]]) -> None:
        facts, devices = self.report.ranks, self._devices(self._members)
        groups = [[rank for rank in host if rank in devices] for host in hosts]
        answers = await self._together({"do": "gpus", "timeout": self.wait}, groups, devices)
        self._pass_on(answers, "gpus", grave=True)
        for ranks in groups:
            remedy = "See nvidia-smi there, and that ACCL was built for this GPU and driver."
            if self._report_failure(answers, ranks, "gpus", remedy) or set(ranks) - set(answers):
                continue
            for rank in ranks:
                self.report.peer_access[rank] = [ranks[place] for place in answers[rank]["peers"]]
            apart = [r for r in ranks if len(self.report.peer_access[r]) < len(ranks) - 1]
            if apart:
                settings = facts[apart[0]]["settings"]
                is_off = settings["NCCL_P2P_DISABLE"] == "1" or settings["NCCL_P2P_LEVEL"]
                self.report.advise(
                    "gpus",
                    apart,
                    f"some GPUs of {self.report.host_name(ranks[0])} have no peer access, so data "
                    "goes through host memory",
                    "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL."
                    if is_off
                    else "Many PCIe boxes have none. If `nvidia-smi topo -p2p r` shows it, let all "
                    "ranks see all GPUs, and share one IPC and PID namespace.",
                )

    async def _measure_links(self, hosts: Sequence[int]) -> None:
        if len(hosts) < 2:
            return
        found: dict[links.Pair, Link] = {}
        deadline = time.monotonic() + self.seconds
        for number, pairs in enumerate(links.tournament(hosts)):
            if number >= _LEAST_ROUNDS and time.monotonic() > deadline:
                break
            await self._measure(pairs, found)
        deadline = time.monotonic() + self.seconds
        while time.monotonic() < deadline:
            pairs = links.Analysis(list(found.values())).doubtful()
            if not (
                pairs := [pair for pair in pairs if set(pair) <= self.coordinator.by_rank.keys()]
            ):
                break
            await self._measure(links.disjoint(pairs), found)
        self.report.links = [link for _, link in sorted(found.items())]
        links.Analysis(self.report.links).judge(self.report)

    async def _measure(self, pairs: Sequence[links.Pair], found: dict[links.Pair, Link]) -> None:
        task = {"do": "link", "timeout": min(self.wait, _LINK_TIMEOUT), "seconds": _TRIAL_SECONDS}
        answers = await self._together(task, pairs)
        for pair in pairs:
            error = next((e for rank in pair if (e := answers.get(rank, {}).get("error"))), "")
            if not error and not set(pair) <= answers.keys():
                continue
            for source, target in (pair, pair[::-1]):
                link = found.setdefault((source, target), Link(source, target))
                link.trials += 1
                link.error = error
                if not error:
                    answer = answers[source]
                    link.bytes_per_second = max(link.bytes_per_second, answer["bytes_per_second"])
                    link.latency = min(link.latency or answer["latency"], answer["latency"])
