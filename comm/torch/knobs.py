"""What the autotuner may change about a DDP model and its group, and how it changes them."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from accl.torch import build, compression, models
from accl.tuning import Rule, neighbours

Layout = list[list[int]]  # Each bucket's parameters, by index.

FIRST_BUCKET_BYTES = 1 << 20  # As in DDP, the first bucket is small so that sending starts early.
SMALLEST_BUCKET_BYTES = 64 << 10
# In the order of their usual effect, since the steps may run out.
LOWER = ("connections", "algorithm", "slice_bytes", "channels", "socket_buffer_bytes")


@dataclasses.dataclass(frozen=True)
class Choice:
    """None leaves a layer as it was."""

    bucket_bytes: int | None = None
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
        self.bucket_bytes: int | None = None  # Of the choice in force.
        self._order = list(itertools.chain(*self._layout))
        if model.find_unused_parameters and not model.static_graph:
            self._order.sort(reverse=True)  # DDP has not recorded the order in which they come.
        self._first_cap = min(model.bucket_bytes_cap, sum(self._bytes))
        # A hook may keep state by bucket, as PowerSGD does. Which buckets DDP skips depends on
        # what is in them.
        self.buckets_fixed = compression.has_hook(model) or model.skip_all_reduce_unused_params
        self._first_rules: list[Rule] = self._backend.rules()
        self._rules = self._first_rules
        self._first_rule = self._rule_in_force()

    def all(self) -> list[Callable[[Choice], list[Choice]]]:
        return [self._other_buckets, *(functools.partial(self._other, name) for name in LOWER)]

    def apply(self, choice: Choice) -> None:
        """A collective, for the end of a step."""
        self.apply_rule(choice)
        self.bucket_bytes = choice.bucket_bytes
        layout, model = self._layout_for(choice.bucket_bytes), self._model()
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
        values = {"bucket_bytes": choice.bucket_bytes} | {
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
            if name == next((n for n in LOWER if getattr(other, n) != getattr(rule, n)), None)
        ]
        return [dataclasses.replace(choice, rule=other) for other in rules[:3]]

    def _other_buckets(self, choice: Choice) -> list[Choice]:
        """Wide steps at first, and finer ones around a winner."""
        if self.buckets_fixed:
            return []
        cap = choice.bucket_bytes or self._first_cap
        factors = (1 / 2, 2) if choice.bucket_bytes else (1 / 4, 4, 1 / 16, 16)
        layouts, others = [self._layout_for(choice.bucket_bytes)], []
        for factor in factors:
            other = max(int(cap * factor), SMALLEST_BUCKET_BYTES)
            # Below the parameters' own size, it takes a longer step to change anything.
            while factor > 1 and other < sum(self._bytes) and self._layout_for(other) in layouts:
                other *= 2
            if (layout := self._layout_for(other)) not in layouts:
                layouts.append(layout)
                others.append(dataclasses.replace(choice, bucket_bytes=other))
        return others

    def _layout_for(self, cap: int | None) -> Layout:
        """Not torch's own packing, whose order of buckets can depend on the rank's device."""
        if cap is None:
            return self._first_layout
        full: Layout = []
        filling: dict[object, tuple[list[int], int]] = {}
        for index in self._order:
            kind = self._kinds[index]
            members, size = filling.pop(kind, ([], 0))
            members.append(index)
            size += self._bytes[index]
            if size >= (cap if full else min(cap, FIRST_BUCKET_BYTES)) or kind == index:
                full.append(members)
            else:
                filling[kind] = members, size
        return full + [members for members, _ in filling.values()]

    def _bucket_sizes(self, choice: Choice) -> tuple[int, int]:
        """The bytes in the bucket that holds the median byte, and in the largest."""
        layout = self._layout_for(choice.bucket_bytes)
        sizes = sorted(sum(self._bytes[index] for index in bucket) for bucket in layout)
        half = sum(sizes) / 2
        totals = zip(sizes, itertools.accumulate(sizes), strict=True)
        return next(size for size, total in totals if total >= half), sizes[-1]
