"""Works out, on the CPU, which tokens of a padded batch are needed, and how they group."""

from dataclasses import dataclass

import torch

from accl.train.padding.attention import Sequences

NO_LABEL = -100


@dataclass(frozen=True)
class Packing:
    shape: torch.Size  # Of the padded batch.
    places: torch.Tensor  # Of the kept tokens, in the flattened batch.
    sequences: Sequences

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        """From (rows or 1, length, ...) to (1, tokens, ...)."""
        rows = padded.expand(self.shape[0], *padded.shape[1:])
        return rows.flatten(0, 1).index_select(0, self.places.to(padded.device))[None]

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        padded = packed.new_zeros(self.shape.numel(), *packed.shape[2:])
        padded.index_copy_(0, self.places.to(packed.device), packed[0])
        return padded.view(*self.shape, *packed.shape[2:])


def leading_pads(real: torch.Tensor) -> torch.Tensor:
    """The last of each row's left padding. A causal model predicts the first real token from it."""
    before_any = real.cumsum(dim=1) == 0
    return before_any & torch.nn.functional.pad(real[:, 1:], (0, 1))


def plan(real: torch.Tensor, blind: torch.Tensor, device: torch.device) -> Packing:
    """Keeps the `real` tokens, and the `blind` pads, each of which is a sequence of its own."""
    places = (real | blind).flatten().nonzero()[:, 0]
    seeing = real.flatten()[places]
    lengths = torch.stack([blind.sum(dim=1), real.sum(dim=1)], dim=1).flatten()
    lengths = lengths[lengths > 0]
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    filled = torch.arange(int(lengths.max()), device="cpu") < lengths[:, None]
    cells = filled.flatten().nonzero()[:, 0]
    sequences = Sequences(
        bounds.to(device),
        filled.to(device),
        cells.to(device),
        None if seeing.all() else seeing.to(device),
    )
    return Packing(real.shape, places.to(device), sequences)
