"""Cuts a row of pieces to fit some cards. It knows only sizes and rooms, in bytes.

Cards are filled from the end of the row, since the host takes what is left at its start. Each
takes all that it can, which is the best possible, so more room never gives a worse layout.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from operator import add
from typing import NamedTuple

from discover.planning.layout import Layout, Pieces


class Step(NamedTuple):
    """What is left to the host: every piece before `start`, and experts before `experts_from`."""

    start: int = 0
    experts_from: int = 0

    @classmethod
    def of(cls, layout: Layout) -> "Step":
        return cls(layout.cuts[0], layout.experts_from)

    def layout(self, cards: int, end: int) -> Layout:
        """A layout of this step, for questions that do not depend on the cuts between cards."""
        return Layout((self.start, *[end] * cards), self.experts_from)


def offload_steps(pieces: Pieces) -> list[Step]:
    """Experts go first, since each is read for few tokens; then whole layers. The output stays."""
    steps = [Step(0, expert + 1) for expert in pieces.experts]
    every_expert = steps[-1].experts_from if steps else 0
    return steps + [Step(start, every_expert) for start in pieces.starts[1:-1]]


class Packer:
    def __init__(self, pieces: Pieces, context_sums: Sequence[int], tail: int) -> None:
        """`tail` is the first of the pieces that have to be on the last card."""
        self._pieces, self._tail = pieces, tail
        self._experts = pieces.expert_sums
        parts = zip(pieces.dense_sums, pieces.adapter_sums, context_sums, strict=True)
        self._others = [dense + adapters + context for dense, adapters, context in parts]
        self._all = list(map(add, self._others, self._experts))

    def size(self, step: Step) -> int:
        """All that the cards have to hold."""
        return self._before(self._pieces.end, step) - self._before(step.start, step)

    def pack(self, rooms: Sequence[int], step: Step) -> Layout | None:
        if min(rooms) < 0 or sum(rooms) < self.size(step):
            return None
        cuts = [self._pieces.end]
        for room in reversed(rooms):
            cuts.append(self._earliest_cut(self._before(cuts[-1], step) - room, step))
        if cuts[-1] != step.start or cuts[1] > max(self._tail, step.start):
            return None
        return Layout(tuple(reversed(cuts)), step.experts_from)

    def first_within(self, room: int, steps: Sequence[Step]) -> int:
        """The index of the first step that would fit if the cards were one."""
        return bisect_left(steps, -room, key=lambda step: -self.size(step))

    def pack_most(self, rooms: Sequence[int], steps: Sequence[Step]) -> Layout | None:
        """The layout for the first of `steps` that has one."""
        first = self.first_within(sum(rooms), steps)
        if first == len(steps):
            return None
        if layout := self.pack(rooms, steps[first]):
            return layout
        at = bisect_left(steps, True, first, key=lambda step: bool(self.pack(rooms, step)))
        return self.pack(rooms, steps[at]) if at < len(steps) else None

    def spread(self, rooms: Sequence[int], step: Step) -> Layout:
        """In proportion to the rooms, whether or not that fits."""
        shares = list(accumulate(max(room, 1) for room in rooms))
        last = max(self._tail, step.start)
        places = [cut for cut in self._pieces.starts if step.start <= cut <= last]
        before = partial(self._before, step=step)
        cuts = []
        for share in shares[:-1]:
            wanted = before(step.start) + self.size(step) * share // shares[-1]
            at = bisect_left(places, wanted, hi=len(places) - 1, key=before)
            earlier, later = places[max(at - 1, 0)], places[at]
            cuts.append(earlier if wanted - before(earlier) < before(later) - wanted else later)
        return Layout((step.start, *cuts, self._pieces.end), step.experts_from)

    def split(self, shares: Sequence[float], step: Step) -> Layout:
        """As llama.cpp cuts for `--tensor-split`: by the number of layers, not by their size."""
        starts = [cut for cut in self._pieces.starts if cut >= step.start]
        count, total = len(starts) - 1, sum(shares)
        bounds = [round(share / total, 7) for share in accumulate(shares)]
        owners = [bisect_right(bounds, round(layer / count, 7)) for layer in range(count)]
        cuts = [starts[bisect_left(owners, card)] for card in range(len(shares))]
        return Layout((*cuts, self._pieces.end), step.experts_from)

    def _earliest_cut(self, least: int, step: Step) -> int:
        """The first place to cut at which the running total has reached `least`."""
        if least > self._all[step.experts_from]:
            cut = bisect_left(self._all, least, step.start)
        else:
            cut = bisect_left(self._others, least - self._experts[step.experts_from], step.start)
        # Cutting within a layer takes flags that stop cards from working at once. With experts on
        # the host they cannot anyway, and a layer's experts are too large to leave room for.
        starts = self._pieces.starts
        return cut if step.experts_from else starts[bisect_left(starts, cut)]

    def _before(self, cut: int, step: Step) -> int:
        """A running total: the difference between two cuts is what a card holds between them."""
        return self._others[cut] + self._experts[max(cut, step.experts_from)]
