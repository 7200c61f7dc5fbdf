"""What a plan would allocate in each place: as measured if it was, and otherwise by arithmetic."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from discover.planning import arguments as flags
from discover.planning.companions import Companion
from discover.planning.compute import Compute, Role, Stage, roles
from discover.planning.context import Context
from discover.planning.layout import Pieces
from discover.planning.measurement import Buffers, Measurement, Plan, Usage
from discover.planning.packing import Packer, Step, offload_steps
from discover.planning.request import Request
from discover.records.text import MIB

_MASK_BYTES = 6  # for each token of a batch and each cell: a float and a half
_KEPT_CONTEXTS = 4
_TOLERANCE, _LEAST_TOLERANCE = 0.01, 16 * MIB


class Share(NamedTuple):
    """A companion's part of a plan."""

    card: Buffers = Buffers()
    host: Buffers = Buffers()
    is_measured: bool = True


class Costs:
    """Holds for every request of one model with the same arguments, whatever its context."""

    def __init__(
        self, request: Request, measurements: Sequence[Measurement], weights_only: bool = False
    ) -> None:
        self._request, self.measurements, self.weights_only = request, measurements, weights_only
        self.pieces = Pieces(request, {name for each in measurements for name in each.unused})
        self._context = Context(request, self.pieces, measurements)
        self._compute = Compute(request, self.pieces, self._context, measurements)
        self._for_adapters = 0 if weights_only else self._compute.for_adapters
        self._exact = {(each.kinds, each.layout, each.ctx_size): each for each in measurements}
        self.offload_steps = offload_steps(self.pieces)
        by_stage = groupby(self.offload_steps, lambda step: self.stage(step, cards=1))
        self.offload_stages = [(stage, list(steps)) for stage, steps in by_stage]
        # A search asks the same few questions many times. These are small, as many models are kept.
        self._context_sums = lru_cache(_KEPT_CONTEXTS)(self._context.sums)
        self._on_card = lru_cache(128)(self._compute.on_card)
        self._packers: dict[int, Packer] = {}

    def stage(self, step: Step, cards: int) -> Stage:
        return self._compute.stage_of(step.layout(cards, self.pieces.end))

    def exact(self, plan: Plan) -> Measurement | None:
        return self._exact.get((plan.kinds, plan.layout, plan.ctx_size))

    def is_known(self, plan: Plan) -> bool:
        """Whether its figures are close enough to the truth that a dry run would add nothing."""
        if self.exact(plan):
            return True
        if not plan.cards or self.pieces.elsewhere_bytes:
            return False
        smallest = min(card.total for card in self.cards(plan, careful=True))
        if self._compute.drift > max(smallest * _TOLERANCE, _LEAST_TOLERANCE):
            return False
        return self._compute.is_anchored(plan.kinds, plan.layout, plan.ctx_size)

    def cards(self, plan: Plan, careful: bool) -> list[Buffers]:
        """The model's own buffers on each card, with its adapters."""
        layout, pieces = plan.layout, self.pieces
        if measured := self.exact(plan):
            margin = Buffers(compute=self._compute.beyond_dry_run(layout))
            rows = [row.plus(margin) for row in measured.model.cards]
        else:
            stage, context = self._compute.stage_of(layout), self._on_cards(plan.ctx_size)
            rows = [
                Buffers(
                    pieces.weights(start, stop, layout.experts_from),
                    context[stop] - context[start],
                    self._estimate(kind, role, stage, plan.ctx_size, careful),
                )
                for kind, role, (start, stop) in zip(
                    plan.kinds, roles(layout.cards), layout.runs, strict=True
                )
            ]
        return [
            row.plus(Buffers(pieces.adapters(*run), 0, self._for_adapters))
            for row, run in zip(rows, layout.runs, strict=True)
        ]

    def host(self, plan: Plan) -> Buffers:
        """llama.cpp's own row leaves out repacked weights, so the sums are its floor."""
        layout, start = plan.layout, plan.layout.cuts[0]
        measured = self.exact(plan)
        weights = max(self.pieces.on_host(layout), measured.model.host.weights if measured else 0)
        weights += self.pieces.adapters(0, start)
        if self.weights_only:
            return Buffers(weights)
        if measured:
            return measured.model.host._replace(weights=weights)
        context = self.host_context(start, plan.ctx_size)
        return Buffers(weights, context, self._compute.on_host(layout, plan.ctx_size))

    def host_context(self, start: int, ctx_size: int) -> int:
        """If the cards' pieces begin at `start`."""
        if self.weights_only:
            return 0
        sums = self._context_sums(ctx_size)
        return sums[-1 if self._request.placement.context_on_host else start]

    def offloaded(self, plan: Plan) -> int:
        """With what llama.cpp keeps back by itself: by its config file, or for want of a kernel."""
        measured = self.exact(plan)
        unplanned = (
            measured.model.host.weights - self.pieces.on_host(plan.layout) if measured else 0
        )
        return self.pieces.offloaded(plan.layout) + (
            unplanned if unplanned > _LEAST_TOLERANCE else 0
        )

    def draft(self, ctx_size: int, on_card: bool) -> Share:
        """A draft model's buffers, or those of an MTP context."""
        companions, args = self._request.companions, self._request.args
        if not companions.drafts:
            return Share()
        found = [(each.draft, each.ctx_size) for each in self.measurements if each.draft]
        if not found:
            on_card &= args.value(flags.DRAFT_GPU_LAYERS) != "0"
            return _by_file_size(companions.draft, on_card)
        usage, measured_at = min(
            found, key=lambda each: (bool(each[0].cards) != on_card, abs(each[1] - ctx_size))
        )
        then, now = self._request.cells(measured_at), self._request.cells(ctx_size)
        if now != then and not args.has(flags.DRAFT_CTX_SIZE):
            usage = _stretched(usage, then, now, self._request.parallel)
        return _share(usage, on_card)

    def projector(self, on_card: bool) -> Share:
        projector = self._request.companions.projector
        if not projector:
            return Share()
        if found := [each.projector for each in self.measurements if each.projector]:
            return _share(min(found, key=lambda each: bool(each.cards) != on_card), on_card)
        return _by_file_size(projector, on_card)

    def packer(self, ctx_size: int) -> Packer:
        if ctx_size not in self._packers:
            if len(self._packers) >= _KEPT_CONTEXTS:
                self._packers.clear()
            # An MTP context is charged to the last card, so the layers that it uses must be there.
            has_mtp = self._request.companions.has_mtp
            mtp_layers = self._request.model.number("nextn_predict_layers") if has_mtp else 0
            tail = self.pieces.starts[max(self.pieces.layers - mtp_layers, 0)]
            self._packers[ctx_size] = Packer(self.pieces, self._on_cards(ctx_size), tail)
        return self._packers[ctx_size]

    def working_room(
        self, kinds: tuple[str, ...], stage: Stage, ctx_size: int, careful: bool
    ) -> list[int]:
        """What each card needs besides its pieces, in any layout of this stage."""
        places = list(zip(kinds, roles(len(kinds)), strict=True))
        sizes = {place: self._estimate(*place, stage, ctx_size, careful) for place in set(places)}
        return [sizes[place] + self._for_adapters for place in places]

    def _estimate(self, kind: str, role: Role, stage: Stage, ctx_size: int, careful: bool) -> int:
        return 0 if self.weights_only else self._on_card(kind, role, stage, ctx_size, careful)

    def _on_cards(self, ctx_size: int) -> list[int]:
        if self.weights_only or self._request.placement.context_on_host:
            return [0] * (self.pieces.end + 1)
        return self._context_sums(ctx_size)


def _by_file_size(companion: Companion | None, on_card: bool) -> Share:
    weights = Buffers(companion.model.weight_bytes if companion else 0)
    return Share(weights, Buffers(), False) if on_card else Share(Buffers(), weights, False)


def _share(usage: Usage, on_card: bool) -> Share:
    on_cards = Buffers(*map(sum, zip(*usage.cards, strict=True)))
    if not on_card:
        return Share(host=usage.host.plus(on_cards))
    if not usage.cards:  # measured without the card, so we cannot tell what would stay behind
        return Share(usage.host._replace(compute=2 * usage.host.compute), usage.host)
    return Share(on_cards, usage.host)


def _stretched(usage: Usage, then: int, now: int, slots: int) -> Usage:
    """The same with `now` cells in place of `then`."""
    before = sum(cache.size for cache in usage.caches)
    after = sum(cache.size_at(now) for cache in usage.caches)
    mask = _MASK_BYTES * usage.micro_batch * now * slots if now > then else 0

    def stretch(row: Buffers) -> Buffers:
        context = -(-row.context * after // before) if before else row.context
        return Buffers(row.weights, context, row.compute + mask)

    return usage._replace(cards=tuple(map(stretch, usage.cards)), host=stretch(usage.host))
