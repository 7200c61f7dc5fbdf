"""A model as a row of pieces, and a layout as cuts in that row.

llama.cpp gives each card a run of whole layers, and leaves the first layers on the host. A piece
is a layer less its experts, or one of its expert tensors, which a flag can move alone. The output
layer is the last piece. Sums over the row make the size of any run two look-ups.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from discover.planning.placement import EXPERTS
from discover.planning.request import Request

_LAYER = re.compile(r"(?:^|\.)blk\.(\d{1,9})\.")
_EXPERT = re.compile(EXPERTS)
_EMBEDDING = "token_embd.weight"
# The input layer is looked up, not multiplied, so llama.cpp always keeps it on the host.
_INPUTS = ("token_embd.", "position_embd.", "token_types.", "per_layer_token_embd.")
_PADDING = 1024  # a backend aligns each tensor, and pads its last row


class Layout(NamedTuple):
    """Card i holds the pieces from cuts[i] to cuts[i + 1], and the host those before cuts[0]."""

    cuts: tuple[int, ...]
    experts_from: int = 0  # expert pieces before this one are on the host, whatever the cuts

    @property
    def cards(self) -> int:
        return len(self.cuts) - 1

    @property
    def runs(self) -> list[tuple[int, int]]:
        return list(pairwise(self.cuts))


@dataclass(slots=True)
class Piece:
    layer: int
    expert: str | None = None  # as in "ffn_up_exps"
    size: int = 0
    largest_tensor: int = 0
    adapter_bytes: int = 0


class Pieces:
    def __init__(self, request: Request, unused: Collection[str] = ()) -> None:
        """`unused` names tensors that llama.cpp skips. They change no piece's place in the row."""
        model = request.model
        self.layers = model.layers
        self.input_bytes = 0  # always on the host
        self.pinned_bytes = 0  # put on the host by the caller's flags
        self.largest_pinned = 0
        self.elsewhere_bytes = 0  # put on named cards by the caller's flags
        self.copied_bytes = 0  # the embedding table, where it serves as the output layer too
        by_layer: list[dict[str | None, Piece]] = [
            {None: Piece(layer)} for layer in range(self.layers + 1)
        ]
        for name, size in model.tensors.items():
            self._add(request, by_layer, name, 0 if name in unused else size + _PADDING)
        if "output.weight" not in model.tensors:
            self.copied_bytes = model.tensors.get(_EMBEDDING, 0)
            by_layer[-1][None].size += self.copied_bytes
        for adapter in request.companions.adapters:
            for name, size in adapter.tensors.items():
                by_layer[self._layer_of(name)][None].adapter_bytes += size + _PADDING

        self.row = [piece for layer in by_layer for piece in layer.values()]
        self.end = len(self.row)
        self.starts = sums(map(len, by_layer))  # each layer's first piece, then the end
        self.layers_before = sums(not piece.expert for piece in self.row)
        self.experts = [at for at, piece in enumerate(self.row) if piece.expert]
        self.dense_sums = sums(0 if piece.expert else piece.size for piece in self.row)
        self.expert_sums = sums(piece.size if piece.expert else 0 for piece in self.row)
        self.adapter_sums = sums(piece.adapter_bytes for piece in self.row)
        self.largest_before = _peaks(piece.largest_tensor for piece in self.row)
        self.largest_expert_before = _peaks(
            piece.largest_tensor if piece.expert else 0 for piece in self.row
        )

    def _add(
        self, request: Request, by_layer: list[dict[str | None, Piece]], name: str, size: int
    ) -> None:
        layer = self._layer_of(name)
        override = request.placement.override_for(name, layer)
        if override and override.device:
            self.elsewhere_bytes += size
        elif name.startswith(_INPUTS):
            self.input_bytes += size
        elif override:
            self.pinned_bytes += size
            self.largest_pinned = max(self.largest_pinned, size)
        else:
            match = _EXPERT.search(name) if layer < self.layers else None
            expert = match[0][1:] if match else None
            piece = by_layer[layer].setdefault(expert, Piece(layer, expert))
            piece.size += size
            piece.largest_tensor = max(piece.largest_tensor, size)

    def _layer_of(self, tensor: str) -> int:
        match = _LAYER.search(tensor)
        return min(int(match[1]), self.layers) if match else self.layers

    @property
    def on_cpu(self) -> Layout:
        return Layout((self.end,))

    def layers_in(self, start: int, stop: int) -> range:
        """The layers that belong to the card with this run: those whose first piece it holds."""
        return range(bisect_left(self.starts, start), bisect_left(self.starts, stop))

    def weights(self, start: int, stop: int, experts_from: int = 0) -> int:
        """The model's bytes in a run, less the experts that are on the host."""
        experts = self.expert_sums[stop] - self.expert_sums[min(max(start, experts_from), stop)]
        return self.dense_sums[stop] - self.dense_sums[start] + experts

    def adapters(self, start: int, stop: int) -> int:
        return self.adapter_sums[stop] - self.adapter_sums[start]

    def offloaded(self, layout: Layout) -> int:
        """Weights that are on the host, though a GPU could hold them."""
        on_cards = self.weights(layout.cuts[0], self.end, layout.experts_from)
        stranded = 0 if layout.cards else self.elsewhere_bytes
        return self.weights(0, self.end) - on_cards + self.pinned_bytes + stranded

    def on_host(self, layout: Layout) -> int:
        unmade_copy = self.copied_bytes if layout.cuts[0] == self.end else 0
        return self.input_bytes + self.offloaded(layout) - unmade_copy


def sums(sizes: Iterable[int]) -> list[int]:
    """Element i is the sum of the first i sizes."""
    return list(accumulate(sizes, initial=0))


def _peaks(sizes: Iterable[int]) -> list[int]:
    return list(accumulate(sizes, max, initial=0))
