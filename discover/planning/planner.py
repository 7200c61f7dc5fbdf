"""Decides which dry runs a question needs, runs them, and remembers what they found.

The first is made at the layout that the header suggests, so one is usually enough. Another
follows only if the best plan turns out to be of a kind that has not been measured.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field

import anyio

from discover._tasks import in_thread
from discover.interpret.pools import HOST, overhead_of
from discover.planning import arguments as flags
from discover.planning.build import Build, ask_for_help
from discover.planning.costs import Costs
from discover.planning.dry_run import NoTable, as_measured, dry_run, without_cards
from discover.planning.measured import Measured
from discover.planning.measurement import Measurement, Plan
from discover.planning.needs import by_pool
from discover.planning.request import Request
from discover.planning.search import UNLIMITED, Search
from discover.planning.store import Store, build_digest, build_folders
from discover.recordings.files import digest
from discover.records.errors import InsufficientMemoryError
from discover.records.report import Report
from discover.records.text import MIB

# Claims bytes by pool for as long as it is entered, or raises InsufficientMemoryError.
Hold = Callable[[Mapping[str, int]], AbstractAsyncContextManager[object]]

_MOST_MODELS = 512
_MOST_TABLES = 16  # a large model's sums take half a megabyte, and milliseconds to make again
_MOST_MEASUREMENTS = 32  # of one model
_MOST_DRY_RUNS = 4  # for one question
_DRY_RUN_BYTES = 16 * MIB  # besides the driver's own; it allocates no weights and no cache


@dataclass
class _Known:
    """All that is known of one model, with one set of arguments, on one build."""

    key: str
    measurements: list[Measurement]
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    is_sized: bool = False  # whether a question has been answered from a dry run on cards
    old_build: Build | None = None  # set if the build has no dry run
    ctx_ceiling: int = UNLIMITED  # lowered when a context makes llama.cpp abort


class Planner:
    """Any number of tasks may share one."""

    def __init__(self, timeout: float, cache: bool = True) -> None:
        self._timeout, self._store = timeout, Store(cache)
        self._known: OrderedDict[str, _Known] = OrderedDict()
        self._tables: OrderedDict[str, Costs] = OrderedDict()
        self._builds: dict[str, Build] = {}
        self._build_digests: dict[object, str] = {}

    def forget(self) -> None:
        """What is on disk stays: it is found again only if the build is still the same."""
        self._known, self._builds, self._build_digests = OrderedDict(), {}, {}

    async def build(self, report: Report) -> Build:
        key = await self._build_digest(report)
        if key not in self._builds:
            if (text := await in_thread(self._store.read, key)) is None:
                text = await ask_for_help(report, self._timeout)
                await in_thread(self._store.write, key, text)
            self._builds[key] = Build.from_help(text)
        return self._builds[key]

    async def measure(
        self,
        report: Report,
        request: Request,
        available: Mapping[str, int],
        hold: Hold,
        *,
        for_launch: bool = False,
    ) -> Measured:
        """Once a model is sized, only a launch is worth another dry run; the rest is arithmetic."""
        known = await self._recall(report, request)
        ran_child = False
        if for_launch or not known.is_sized:
            async with known.lock:
                for _ in range(_MOST_DRY_RUNS):
                    costs = self._costs(known, request)
                    if not (plan := _worth_measuring(known, costs, report, request, available)):
                        break
                    if not await self._add_measurement(known, report, request, plan, hold):
                        break
                    ran_child = True
            wants_cards = bool(report.devices) and request.devices != ()
            known.is_sized |= any(bool(each.kinds) == wants_cards for each in known.measurements)
        costs = self._costs(known, request)
        if known.old_build and not request.offload:
            costs = Costs(request, [], weights_only=True)
        return Measured(request, report, costs, known.old_build, known.ctx_ceiling, ran_child)

    async def _recall(self, report: Report, request: Request) -> _Known:
        args = as_measured(request).args
        variables = sorted(
            item for item in args.variables.items() if flags.bears_on_memory(item[0])
        )
        build = await self._build_digest(report)
        key = digest(
            build, request.model, request.companions, request.parallel, request.placement.mode,
            args.words, variables,
        )  # fmt: skip
        if key not in self._known:
            stored = await in_thread(self._store.read_measurements, key)
            self._known.setdefault(key, _Known(key, stored))
            if len(self._known) > _MOST_MODELS:
                self._known.popitem(last=False)
        self._known.move_to_end(key)
        known = self._known[key]
        if build in self._builds and not self._builds[build].supports(flags.FIT):
            known.old_build = self._builds[build]
        return known

    def _costs(self, known: _Known, request: Request) -> Costs:
        costs = self._tables.pop(known.key, None)
        if costs is None or costs.measurements is not known.measurements:
            costs = Costs(request, known.measurements)
        self._tables[known.key] = costs  # now the newest
        if len(self._tables) > _MOST_TABLES:
            self._tables.popitem(last=False)
        return costs

    async def _build_digest(self, report: Report) -> str:
        key = (*report.command, build_folders(report))
        if (found := self._build_digests.get(key)) is None:
            found = self._build_digests[key] = await in_thread(build_digest, report)
        return found

    async def _add_measurement(
        self, known: _Known, report: Report, request: Request, plan: Plan, hold: Hold
    ) -> bool:
        """False if there is nothing more to be learnt."""
        try:
            found = await self._take(known, report, request, plan, hold)
        except NoTable as failure:
            # Asked only now, since even the help text costs a start of the driver.
            if failure.answered and not (build := await self.build(report)).supports(flags.FIT):
                known.old_build = build
                return False
            raise failure.as_error() from None
        if found is None:
            return False
        stored = await in_thread(self._store.read_measurements, known.key)  # by other processes
        merged = {
            (each.kinds, each.layout, each.ctx_size): each
            for each in (*stored, *known.measurements, found)
        }
        known.measurements = list(merged.values())[-_MOST_MEASUREMENTS:]
        await in_thread(self._store.write_measurements, known.key, known.measurements)
        return True

    async def _take(
        self, known: _Known, report: Report, request: Request, plan: Plan, hold: Hold
    ) -> Measurement | None:
        """On the plan's cards, or without them if they are too full and nothing else is known."""
        costs = self._costs(known, request)
        bill = Search(request, report, costs, _no_limits(report)).bill(plan)
        sizes = [(row.device, overhead_of(row.device) + _DRY_RUN_BYTES) for row in bill.rows]
        claim = {pool: size for pool, size in by_pool(sizes, 0, 0).items() if size}
        with suppress(InsufficientMemoryError):
            async with hold(claim) if claim else nullcontext():
                try:
                    return await self._survive(known, report, request, plan)
                except NoTable as failure:
                    if not failure.ran_out_of_memory or not claim:
                        raise
        if known.measurements:
            return None
        on_cpu = Plan((), costs.pieces.on_cpu, plan.ctx_size)
        return await self._survive(known, report, without_cards(request), on_cpu)

    async def _survive(
        self, known: _Known, report: Report, request: Request, plan: Plan
    ) -> Measurement:
        """An oversized context and a bad setting both abort; only one survives a tiny context."""
        pieces = self._costs(known, request).pieces
        try:
            return await dry_run(request, report, pieces, plan, self._timeout)
        except NoTable as failure:
            is_card_full = failure.ran_out_of_memory and plan.cards
            if not failure.aborted or is_card_full or plan.ctx_size <= request.ctx_step:
                raise
        tiny = plan._replace(ctx_size=request.ctx_step)
        found = await dry_run(request, report, pieces, tiny, self._timeout)
        known.ctx_ceiling = max(plan.ctx_size // 2 // request.ctx_step, 1) * request.ctx_step
        return found


def _worth_measuring(
    known: _Known, costs: Costs, report: Report, request: Request, available: Mapping[str, int]
) -> Plan | None:
    if known.old_build:
        return None
    search = Search(request, report, costs, available, careful=False, ctx_ceiling=known.ctx_ceiling)
    ctx_size = request.ctx_size or search.largest_context() or request.ctx_step
    if plan := search.best(ctx_size):
        return None if costs.is_known(plan) else plan
    if costs.measurements:
        return None
    # The header says no, but a refusal needs true figures too. A dry run keeps a record of each
    # cell on the host, so it is not given a context beyond all use.
    return search.nearest(min(ctx_size, request.ctx_limit))


def _no_limits(report: Report) -> dict[str, int]:
    return dict.fromkeys([HOST, *(device.id for device in report.devices)], UNLIMITED)
