"""What the autotuner may change about a DDP model and its group, and how it changes them."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from accl.torch import build, compression, models
from accl.tuning import MOST_SLICE_BYTES, Rule, neighbours

Layout = list[list[int]]  # Each bucket's parameters, by index.

FIRST_BUCKET_BYTES = 1 << 20
SMALLEST_BUCKET_BYTES = 64 << 10
# In the order of their usual effect, since the steps may run out.
LOWER = ("slice_bytes", "connections", "algorithm", "channels", "socket_buffer_bytes")
# Which knob a neighbour has turned. A new algorithm also resets others, so it comes first.
_TURNED = ("algorithm", *LOWER)


@dataclasses.dataclass(frozen=True)
class Buckets:
    cap: int
    # Whether the first is small, as in DDP, so that sending starts early. That costs a call.
    small_first: bool = True


@dataclasses.dataclass(frozen=True)
class Choice:
    """None leaves a layer as it was."""

    buckets: Buckets | None = None
    rule: Rule | None = None  # Its range of sizes is set when it is applied, from the buckets.


class Knobs:
    """Everything here depends only on what all ranks share, so they all see the same choices."""

    def __init__(self, model: Any) -> None:
        access = build.load_reducer()
        parameters = access.parameters(model.reducer)
        self._model = weakref.ref(model)
        self._backend = models.backend_of(model)
        self._cuda = model.device.type == "cuda"
        self._bytes = [parameter.nbytes for parameter in parameters]
        # Parameters may share a bucket if they are of one kind. A sparse one is of its own.
        sparse = access.sparse(model.reducer)
        self._kinds = [i if sparse[i] else (p.dtype, p.device) for i, p in enumerate(parameters)]
        self._first_layout: Layout = access.layout(model.reducer)
        self._layout = self._first_layout
        self.buckets: Buckets | None = None  # Of the choice in force.
        self._order = list(itertools.chain(*self._layout))
        if model.find_unused_parameters and not model.static_graph:
            self._order.sort(reverse=True)  # DDP has not recorded the order in which they come.
        self._first_cap = min(model.bucket_bytes_cap, sum(self._bytes))
        # A hook may keep state by bucket, as PowerSGD does. Which buckets DDP skips depends on
        # what is in them.
        self.buckets_fixed = compression.fixes_buckets(model) or model.skip_all_reduce_unused_params
        self._first_rules: list[Rule] = self._backend.rules()
        self._rules = self._first_rules
        self._first_rule = self._rule_in_force()

    def all(self) -> list[Callable[[Choice], list[Choice]]]:
        return [self._other_buckets, *(functools.partial(self._other, name) for name in LOWER)]

    def layout(self, choice: Choice) -> Layout:
        return self._layout_for(choice.buckets)

    def apply(self, choice: Choice) -> None:
        """A collective, for the end of a step."""
        self.apply_rule(choice)
        self.buckets = choice.buckets
        layout, model = self.layout(choice), self._model()
        if layout != self._layout and model is not None:
            build.load_reducer().set_layout(model.reducer, layout)
            self._layout = layout

    def apply_rule(self, choice: Choice) -> None:
        rules = self._first_rules
        if choice.rule:
            typical, largest = self._bucket_sizes(choice)
            mine = dataclasses.replace(choice.rule, min_bytes=typical // 8, max_bytes=largest)
            rules = [mine, *rules]
        if rules != self._rules:
            self._backend.set_rules(rules)
            self._rules = rules

    def changes(self, choice: Choice) -> dict[str, int | str]:
        rule = choice.rule or self._first_rule
        values: dict[str, Any] = {}
        if choice.buckets:
            values["bucket_bytes"] = choice.buckets.cap
            values["first_bucket_bytes"] = (
                None if choice.buckets.small_first else choice.buckets.cap
            )
        values |= {
            name: getattr(rule, name)
            for name in LOWER
            if getattr(rule, name) != getattr(self._first_rule, name)
        }
        return {name: value for name, value in values.items() if value is not None}

    def _rule_in_force(self) -> Rule:
        """A profile's rule for the typical bucket is where the search starts."""
        typical, _ = self._bucket_sizes(Choice())
        for rule in self._first_rules:
            covers = rule.min_bytes <= typical <= (rule.max_bytes or typical)
            if covers and rule.collective == "all_reduce" and rule.cuda == self._cuda:
                return rule
        return Rule("all_reduce", cuda=self._cuda)

    def _other(self, name: str, choice: Choice) -> list[Choice]:
        typical, _ = self._bucket_sizes(choice)
        rule = choice.rule or self._first_rule
        candidates = self._backend.candidates("all_reduce", typical, cuda=self._cuda)
        rules = [
            other
            for other in neighbours(rule, candidates)
            if name == next((n for n in _TURNED if getattr(other, n) != getattr(rule, n)), None)
        ][:3]
        # The defaults are for a short round trip, and one doubling may gain too little to be seen.
        if name == "slice_bytes" and rules and rule.slice_bytes is None:
            longest = max(other.slice_bytes or 0 for other in rules)
            if longest < min(typical, MOST_SLICE_BYTES // 4):
                rules.append(dataclasses.replace(rule, slice_bytes=4 * longest))
        if name == "connections" and rules and rule.connections is None:
            rules.append(dataclasses.replace(rule, connections=1))
        if name == "algorithm" and not any(one.in_kernel for one in candidates):
            kept = {"slice_bytes": rule.slice_bytes, "channels": rule.channels}
            rules = [dataclasses.replace(other, **kept) for other in rules]  # type: ignore[arg-type]
        return [dataclasses.replace(choice, rule=other) for other in rules]

    def _other_buckets(self, choice: Choice) -> list[Choice]:
        """Wide steps at first, and finer ones around a winner."""
        if self.buckets_fixed:
            return []
        held = choice.buckets or Buckets(self._first_cap)
        factors = (1 / 2, 2) if choice.buckets else (1 / 2, 2, 1 / 4, 4, 1 / 16, 16)
        steps = [
            Buckets(max(int(held.cap * factor), SMALLEST_BUCKET_BYTES), held.small_first)
            for factor in factors
        ]
        layouts, others = [self.layout(choice)], []
        for other in [*steps, Buckets(held.cap, not held.small_first)]:
            # Below the parameters' own size, it takes a longer step to change anything.
            while held.cap < other.cap < sum(self._bytes) and self._layout_for(other) in layouts:
                other = Buckets(2 * other.cap, other.small_first)
            if (layout := self._layout_for(other)) not in layouts:
                layouts.append(layout)
                others.append(dataclasses.replace(choice, buckets=other))
        return others

    def _layout_for(self, buckets: Buckets | None) -> Layout:
        """Not torch's own packing, whose order of buckets can depend on the rank's device."""
        if buckets is None:
            return self._first_layout
        first_cap = min(buckets.cap, FIRST_BUCKET_BYTES) if buckets.small_first else buckets.cap
        full: Layout = []
        filling: dict[object, tuple[list[int], int]] = {}
        for index in self._order:
            kind = self._kinds[index]
            members, size = filling.pop(kind, ([], 0))
            members.append(index)
            size += self._bytes[index]
            if size >= (buckets.cap if full else first_cap) or kind == index:
                full.append(members)
            else:
                filling[kind] = members, size
        return full + [members for members, _ in filling.values()]

    def _bucket_sizes(self, choice: Choice) -> tuple[int, int]:
        """The bytes in the bucket that holds the median byte, and in the largest."""
        layout = self.layout(choice)
        sizes = sorted(sum(self._bytes[index] for index in bucket) for bucket in layout)
        half = sum(sizes) / 2
        totals = zip(sizes, itertools.accumulate(sizes), strict=True)
        return next(size for size, total in totals if total >= half), sizes[-1]
