"""Holds a mode's outputs and gradients against eager mode's.

How far rounding moves them depends on the model: in a deep network with ReLUs, by far more than the
type's precision. So the yardstick is how far eager mode's own numbers move when the weights and
inputs change by a rounding error. Where a mode draws other dropout masks, it is how far they move
with the seed.
"""

import math
import statistics
from collections.abc import Sequence

import torch

SAMPLE = 4096  # Elements of each tensor. All of them would take as much memory as the gradients.
NOISES, ROUNDINGS = 4, 8  # How many of each a difference may be.
FEW_ELEMENTS = 64  # With fewer, how far two draws lie apart is largely chance.
SIZE_SHARE = 0.1  # By which other masks may change the size of an output, or of the whole gradient.
SAME_MASKS = 1e-3  # Outputs that differ by this share of what a seed does had the same masks.

Numbers = dict[str, torch.Tensor]


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced elements, and the root mean square of all."""
    flat = tensor.detach().reshape(-1)
    flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    wide = torch.promote_types(flat.dtype, torch.float32)
    norm = torch.linalg.vector_norm(flat, dtype=wide) / math.sqrt(max(flat.numel(), 1))
    return torch.cat([flat[:: flat.numel() // SAMPLE | 1].to(wide), norm[None]])


def first_difference(got: Numbers, eager: Numbers, nudged: Numbers, rounding: float) -> str | None:
    """Describes it. A tensor that is absent, as an unused weight's gradient, counts as zeros."""
    rows = {}
    for name in {**eager, **got}:
        zeros = torch.zeros_like(eager.get(name, got.get(name)))  # type: ignore[arg-type]
        theirs, noisy, ours = (each.get(name, zeros) for each in (eager, nudged, got))
        if ours.shape != theirs.shape:
            return f"{name} has another shape than in eager mode"
        # Where eager mode itself overflows, there is nothing to compare.
        known = theirs.isfinite() & noisy.isfinite()
        parts = torch.stack([theirs, noisy - theirs, ours - theirs])
        rows[name] = parts.where(known, 0).double().square().mean(dim=1).sqrt().tolist()
    gradients = [row for name, row in rows.items() if name.startswith("the gradient")]
    usual_size, usual_noise = (_root_mean_square([row[i] for row in gradients]) for i in (0, 1))
    share = NOISES * usual_noise / usual_size if usual_size else 0
    for name, (size, noise, error) in rows.items():
        allowed = NOISES * noise + ROUNDINGS * rounding * size
        if name.startswith("the gradient"):
            # One tensor's noise may be small by chance, and some gradients are nothing but noise.
            allowed += share * size + rounding * usual_size
        if not error <= allowed:
            return f"{name} differs from eager mode's by {error / max(size, 1e-30):.2g} of its size"
    return None


def is_another_draw(got: Numbers, eager: Numbers, others: Sequence[Numbers]) -> bool:
    """Whether `got` differs from eager mode as eager mode differs from itself, with other seeds.

    A compiled model may pick another attention kernel, which has its own way to draw masks.
    """
    if any(name not in got or got[name].shape != each.shape for name, each in eager.items()):
        return False
    draws = [got, *others]
    gaps, sizes = {}, {}
    for name, theirs in eager.items():
        stack = torch.stack([draw[name] for draw in draws]).double()
        known = theirs.isfinite() & stack[1:].isfinite().all(dim=0)
        gaps[name] = (stack - theirs).where(known, 0).square().mean(dim=1).sqrt().tolist()
        sizes[name] = stack.where(known, 0)[:, -1].tolist()
    gradients = [name for name in eager if name.startswith("the gradient")]
    usual_gap, *usual_noise = _in_all([gaps[name] for name in gradients])
    # A smaller difference is no matter of masks, so it is an error.
    if not min(usual_noise) / 4 <= usual_gap <= 2 * max(usual_noise):
        return False
    # So is a backward pass with other masks than its forward pass had.
    if all(gaps[name][0] < SAME_MASKS * min(gaps[name][1:]) for name in eager if _is_output(name)):
        return False
    for name, (gap, *noise) in gaps.items():
        is_few = len(eager[name]) < FEW_ELEMENTS
        slack = SIZE_SHARE * (
            max(usual_noise) if name in gradients else is_few * max(sizes[name][1:])
        )
        if not gap <= (2 + 6 * is_few) * max(noise) + slack + 2.0**-7 * max(sizes[name][1:]):
            return False
    outputs = [sizes[name] for name in eager if _is_output(name)]
    return all(
        abs(ours - statistics.fmean(theirs))
        <= SIZE_SHARE * max(theirs) + 2 * (max(theirs) - min(theirs))
        for ours, *theirs in [*outputs, _in_all([sizes[name] for name in gradients])]
    )


def _is_output(name: str) -> bool:
    return name.startswith("output")


def _in_all(rows: Sequence[Sequence[float]]) -> list[float]:
    return [_root_mean_square(column) for column in zip(*rows, strict=True)]


def _root_mean_square(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values) or 1)
