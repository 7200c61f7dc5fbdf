"""Finds the best plan for the memory that is available. It is pure, and takes milliseconds.

The best plan holds the whole model on the fewest cards, the roomiest first. Failing that, and
only if asked, it leaves the fewest bytes of weights on the host.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from discover.interpret.launch import most_together, select_devices
from discover.interpret.pools import HOST, overhead_of, preferred, room_on
from discover.planning.companions import Companion
from discover.planning.compute import Stage
from discover.planning.costs import Costs, Share
from discover.planning.layout import Layout
from discover.planning.measurement import Buffers, Plan, kind_of
from discover.planning.needs import by_pool
from discover.planning.packing import Step
from discover.planning.request import Request
from discover.records.errors import InputError
from discover.records.report import Device, Report

UNLIMITED = 1 << 62


Cards = tuple[Device, ...]


class Row(NamedTuple):
    device: Device
    buffers: Buffers
    model_bytes: int  # the weights of the main model alone


class Bill(NamedTuple):
    """Everything that a plan allocates."""

    rows: list[Row]  # the plan's cards, then any that only a companion uses
    host: Buffers
    mapped_bytes: int
    paged_bytes: int
    is_complete: bool  # False if a file's size stands in for a companion
    needs: dict[str, int]  # by pool


class Search:
    def __init__(
        self,
        request: Request,
        report: Report,
        costs: Costs,
        available: Mapping[str, int],
        *,
        careful: bool = True,
        ctx_ceiling: int = UNLIMITED,
    ) -> None:
        """No context above `ctx_ceiling` fits. For `careful`, see `Compute.on_card`."""
        self._request, self._report, self._costs = request, report, costs
        self._careful, self._ceiling = careful, ctx_ceiling
        self._available = {**available} | ({} if report.host else {HOST: UNLIMITED})
        self._may_offload = request.offload and not request.placement.is_own
        self._named = tuple(select_devices(report, request.devices)) if request.devices else None
        self._free = self._free_on_devices()
        self._kinds = {device.id: kind_of(device) for device in report.devices}
        pieces, gpu_layers = costs.pieces, request.placement.gpu_layers
        host_layers = 0 if gpu_layers is None else max(pieces.layers + 1 - gpu_layers, 0)
        self._first_step = Step(pieces.starts[host_layers])
        self._placements = self._find_placements()

    def best(self, ctx_size: int) -> Plan | None:
        plans = list(self._improving(ctx_size))
        return plans[-1] if plans else None

    def fits(self, ctx_size: int) -> bool:
        return next(self._improving(ctx_size), None) is not None

    def largest_context(self) -> int | None:
        request, limit = self._request, min(self._request.ctx_limit, self._ceiling)
        if self.fits(limit):
            return limit
        sizes = range(request.ctx_step, limit, request.ctx_step)
        if not sizes or not self.fits(sizes[0]):
            count = 0
        else:
            count = bisect_left(sizes, True, 1, key=lambda size: not self.fits(size))
        # A measured context needs no margin, so it may fit where the ones below it do not.
        measured = {each.ctx_size for each in self._costs.measurements if each.ctx_size < limit}
        found = sizes[count - 1] if count else 0
        larger = [size for size in measured if size > found and self.fits(size)]
        return max(larger, default=found) or None

    def nearest(self, ctx_size: int) -> Plan:
        """The plan to show when none fits: everything spread over all that there is."""
        if not self._placements:
            return self._on_cpu(ctx_size)
        cards = max(self._placements, key=self._free_on)
        return Plan(cards, self._whole_layouts(cards, ctx_size, packed=False)[0], ctx_size)

    def bill(self, plan: Plan) -> Bill:
        request, pieces = self._request, self._costs.pieces
        rows = {
            device.id: Row(device, buffers, buffers.weights - pieces.adapters(*run))
            for device, buffers, run in zip(
                plan.cards, self._costs.cards(plan, self._careful), plan.layout.runs, strict=True
            )
        }
        host = self._costs.host(plan)
        mapped = pieces.on_host(plan.layout) if request.maps_weights else 0
        companions = self._companions(plan.cards, plan.ctx_size)
        for devices, share in companions:
            host = host.plus(share.host)
            for device in devices:
                row = rows.get(device.id, Row(device, Buffers(), 0))
                rows[device.id] = row._replace(buffers=row.buffers.plus(share.card))
        paged = mapped if request.paging else 0
        sizes = [(row.device, row.buffers.total + overhead_of(row.device)) for row in rows.values()]
        needs = by_pool(sizes, host.total - paged, request.reserve_bytes)
        is_complete = all(share.is_measured for _, share in companions)
        return Bill(list(rows.values()), host, mapped, paged, is_complete, needs)

    def shortfalls(self, bill: Bill) -> dict[str, int]:
        missing = {pool: size - self._available.get(pool, 0) for pool, size in bill.needs.items()}
        return {pool: size for pool, size in missing.items() if size > 0}

    def _improving(self, ctx_size: int) -> Iterator[Plan]:
        """Plans that fit, each better than the one before."""
        if ctx_size > self._ceiling:
            return
        if self._request.devices == () or (self._request.offload and not self._placements):
            yield from filter(self._holds, [self._on_cpu(ctx_size)])
            return
        for cards in self._placements:
            layouts = self._measured(cards, ctx_size, offloading=False)
            for layout in layouts + self._whole_layouts(cards, ctx_size):
                if self._holds(plan := Plan(cards, layout, ctx_size)):
                    yield plan
                    return
        if self._may_offload:
            yield from self._offloads(ctx_size)

    def _offloads(self, ctx_size: int) -> Iterator[Plan]:
        pieces, on_cpu = self._costs.pieces, self._on_cpu(ctx_size)
        can_page = self._request.paging and self._request.maps_weights
        # To be better is to offload less, or as much on fewer cards. The host sets the first mark.
        best = (UNLIMITED if can_page else self._available[HOST], 0)

        def is_better(layout: Layout) -> bool:
            return (pieces.offloaded(layout), layout.cards) < best

        if self._holds(on_cpu):
            best = (pieces.offloaded(on_cpu.layout), 0)
            yield on_cpu
        subsets = self._prefixes(self._named) if self._named else []
        for cards in sorted(self._placements + subsets, key=len, reverse=True):
            for layout in self._offload_layouts(cards, ctx_size, is_better):
                if is_better(layout) and self._holds(plan := Plan(cards, layout, ctx_size)):
                    best = (pieces.offloaded(layout), layout.cards)
                    yield plan

    def _offload_layouts(
        self, cards: Cards, ctx_size: int, is_better: Callable[[Layout], bool]
    ) -> Iterator[Layout]:
        """The measured ones, so that they win a tie; then the best of each hopeful stage."""
        costs, packer = self._costs, self._costs.packer(ctx_size)
        at = packer.first_within(self._free_on(cards), costs.offload_steps)
        if at == len(costs.offload_steps):
            return
        least = costs.offload_steps[at]
        if not is_better(least.layout(len(cards), costs.pieces.end)):
            return
        yield from self._measured(cards, ctx_size, offloading=True)
        if costs.host_context(least.start, ctx_size) > self._available[HOST]:
            return  # any later step leaves the host still more
        for stage, steps in costs.offload_stages:
            if steps[-1] >= least and is_better(steps[0].layout(len(cards), costs.pieces.end)):
                rooms = self._rooms(cards, stage, ctx_size)
                yield from filter(None, [packer.pack_most(rooms, steps)])

    def _whole_layouts(self, cards: Cards, ctx_size: int, packed: bool = True) -> list[Layout]:
        """An even spread leaves each card the most to spare; a packed one fits most often."""
        packer, step = self._costs.packer(ctx_size), self._first_step
        placement = self._request.placement
        if shares := placement.split:
            shares = (shares + (0.0,) * len(cards))[: len(cards)]
            if not any(shares):
                raise InputError(f"the split gives nothing to any of the {len(cards)} devices")
            return [packer.split(shares, step)]
        if packed and self._free_on(cards) < packer.size(step):
            return []
        rooms = self._rooms(cards, self._costs.stage(step, len(cards)), ctx_size)
        if not packed:
            return [packer.spread(rooms, step)]
        tight = packer.pack(rooms, step)
        return [packer.spread(rooms, step), tight] if tight else []

    def _measured(self, cards: Cards, ctx_size: int, offloading: bool) -> list[Layout]:
        kinds = self._kinds_of(cards)
        return [
            each.layout
            for each in self._costs.measurements
            if (each.ctx_size, each.kinds) == (ctx_size, kinds)
            and offloading == (Step.of(each.layout) != self._first_step)
        ]

    def _rooms(self, cards: Cards, stage: Stage, ctx_size: int) -> list[int]:
        """What each card has left for pieces."""
        working = self._costs.working_room(self._kinds_of(cards), stage, ctx_size, self._careful)
        rooms = {
            card.id: self._free[card.id] - size for card, size in zip(cards, working, strict=True)
        }
        for devices, share in self._companions(cards, ctx_size):
            for device in devices:
                if device.id in rooms:
                    rooms[device.id] -= share.card.total
        return list(rooms.values())

    def _companions(self, cards: Cards, ctx_size: int) -> list[tuple[Cards, Share]]:
        companions, found = self._request.companions, []
        if companions.drafts:
            devices = draft_devices(self._request, self._report, cards)
            found.append((devices, self._costs.draft(ctx_size, bool(devices))))
        if companions.projector:
            devices = projector_devices(self._request, self._report, cards)
            found.append((devices, self._costs.projector(bool(devices))))
        return found

    def _holds(self, plan: Plan) -> bool:
        return not self.shortfalls(self.bill(plan))

    def _on_cpu(self, ctx_size: int) -> Plan:
        return Plan((), self._costs.pieces.on_cpu, ctx_size)

    def _kinds_of(self, cards: Cards) -> tuple[str, ...]:
        return tuple(self._kinds[device.id] for device in cards)

    def _free_on_devices(self) -> dict[str, int]:
        """By device: what is available for buffers."""
        request, available = self._request, self._available
        if request.paging and any(device.integrated for device in self._report.devices):
            # Weights left on the host take no room, so a device could crowd out the rest.
            host = self._costs.host(self._on_cpu(request.ctx_size or request.ctx_limit))
            available = available | {HOST: available[HOST] - host.context - 2 * host.compute}
        return {
            device.id: room_on(device, available) - overhead_of(device) - request.reserve_bytes
            for device in self._report.devices
        }

    def _find_placements(self) -> list[Cards]:
        """The fewest cards first; for each number, each variant's roomiest cards."""
        request, placement = self._request, self._request.placement
        wanted = placement.named_devices + request.companions.named_devices
        required = select_devices(self._report, wanted) if wanted else []
        if request.devices is not None:
            return [self._as_given(self._named)] if self._named else []
        variants: dict[object, list[Device]] = {}
        for device in preferred(self._report.devices):
            variants.setdefault((device.backend, *device.lib_dirs), []).append(device)
        groups = list(variants.values())
        groups = [cards for cards in groups if required and required[0] in cards] or groups
        if placement.split or placement.named_devices or placement.main_gpu is not None:
            # These flags speak of cards by number, so they go in the server's own order.
            count = len(placement.split) or None
            return [
                self._as_given(tuple(each[: most_together(each[0])][:count])) for each in groups
            ]
        placements = [prefix for cards in groups for prefix in self._prefixes(cards)]
        if placement.mode == "none":
            placements = [cards for cards in placements if len(cards) == 1]
        return sorted(placements, key=lambda cards: (len(cards), -self._free_on(cards)))

    def _free_on(self, cards: Cards) -> int:
        return sum(self._free[device.id] for device in cards)

    def _as_given(self, cards: Cards) -> Cards:
        """With no split, the server uses its main GPU alone."""
        placement = self._request.placement
        main = placement.main_gpu or 0
        if placement.mode != "none":
            return cards
        if not 0 <= main < len(cards):
            raise InputError(f"--main-gpu is {main}, but the devices number {len(cards)}")
        return (cards[main],)

    def _prefixes(self, devices: Sequence[Device]) -> list[Cards]:
        first, *rest = sorted(devices, key=lambda device: -self._free[device.id])
        cards = (first, *(device for device in rest if self._free[device.id] > 0))
        return [cards[: n + 1] for n in range(min(len(cards), most_together(first)))]


def draft_devices(request: Request, report: Report, cards: Cards) -> Cards:
    """By default the last card, since a draft head works on the model's own output layer."""
    return _devices(request.companions.draft, report, cards[-1:])


def projector_devices(request: Request, report: Report, cards: Cards) -> Cards:
    return _devices(request.companions.projector, report, cards[:1])


def _devices(companion: Companion | None, report: Report, default: Cards) -> Cards:
    if companion is None or companion.devices is None:
        return default
    return tuple(select_devices(report, companion.devices)) if companion.devices else ()
