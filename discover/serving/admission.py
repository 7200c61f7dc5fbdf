"""Turns a request into a plan, and a plan into a claim: now, after evictions, or after a wait."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import anyio

from discover._log import log
from discover.interpret.pools import HOST, preferred
from discover.planning.measured import Measured
from discover.planning.needs import bytes_by_pool
from discover.planning.planner import Planner
from discover.planning.request import Request
from discover.records.fit import Fit
from discover.records.report import Report
from discover.serving.balance import Balance, plus
from discover.serving.booking import Booking
from discover.serving.books import Books
from discover.serving.claims import hold_for_dry_run, refusal_of
from discover.serving.entries import Sizes
from discover.serving.eviction import choose_victims

if TYPE_CHECKING:
    from discover.serving.launch import Launch

_SETTLE_SECONDS = 10  # for dry runs and stopping servers to give their memory back
_POLL_SECONDS = 0.02
_RELIST_SECONDS = 5  # between the readings that take a child, while queueing


class _Plan(NamedTuple):
    balance: Balance
    available: Sizes  # once the victims have gone
    fits: bool
    victims: list[Launch]
    # False while memory that is about to come back would give a better answer.
    is_settled: bool = True


class Admission:
    """One request's way in. Without a `booking` it can only say what would happen."""

    def __init__(
        self,
        books: Books,
        planner: Planner,
        request: Request,
        evictable: Sequence[Launch],
        booking: Booking | None = None,
    ) -> None:
        self._books, self._planner, self._request = books, planner, request
        self._evictable, self._booking = evictable, booking

    async def fit(self) -> Fit:
        balance = await self._books.opening_balance(self._request.needs_gpu)
        measured = await self._measure(balance)
        if measured.ran_child:
            balance = await self._books.balance()
        settled_by = anyio.current_time() + _SETTLE_SECONDS
        while not (plan := await self._plan(measured, balance, settled_by)).is_settled:
            await anyio.sleep(_POLL_SECONDS)
            balance = await self._books.balance()
        return await self._worded(measured, plan)

    async def admit(self, wait: float) -> tuple[Fit, Report]:
        """Returns with the plan's memory claimed and free."""
        deadline = anyio.current_time() + wait
        balance = await self._books.opening_balance(self._request.needs_gpu)
        evicted: list[int] = []
        while True:
            measured = await self._measure(balance)
            plan, fit = await self._claim_or_queue(measured, deadline)
            if fit and not plan.victims:
                return fit.replace(evict=evicted), plan.balance.report
            if fit:
                # The next round plans on the memory that really came back, with our claim in hand.
                evicted += [victim.pid for victim in plan.victims]
                balance = await self._evict(plan.victims)
            elif anyio.current_time() < deadline and measured.fits(plan.balance.totals()):
                balance = await self._wait_for_room(measured, deadline)
            else:
                raise await self._refusal(measured, plan, wait)

    async def _claim_or_queue(
        self, measured: Measured, deadline: float
    ) -> tuple[_Plan, Fit | None]:
        """The Fit, if its memory is now ours."""
        assert self._booking
        settled_by = anyio.current_time() + _SETTLE_SECONDS
        while True:
            async with self._books.ledger.locked():
                plan = await self._plan(measured, await self._books.balance(), settled_by)
                if plan.is_settled and plan.fits:
                    fit = measured.fit(plan.available)
                    self._booking.take(bytes_by_pool(fit, plan.balance.report))
                    for victim in plan.victims:
                        victim.begin_stopping()
                    return plan, fit
                self._queue(measured, plan.balance, deadline - anyio.current_time())
            if plan.is_settled:
                return plan, None
            await anyio.sleep(_POLL_SECONDS)

    async def _refusal(self, measured: Measured, plan: _Plan, wait: float) -> Exception:
        fit = await self._worded(measured, plan)
        if wait:
            could = measured.fits(plan.balance.totals())
            why = f"We waited {wait:g} s for room." if could else "It would not fit even alone."
            fit = fit.replace(message=f"{fit.message} {why}")
        return refusal_of(fit)

    async def _measure(self, balance: Balance) -> Measured:
        in_hand = self._booking.in_hand if self._booking else {}
        return await self._planner.measure(
            balance.report,
            self._request,
            plus(self._available(balance)),
            partial(hold_for_dry_run, self._books, in_hand),
            for_launch=self._booking is not None,
        )

    @property
    def _standing(self) -> tuple[list[str], float]:
        """The entries that are ours to use, and our place in the queue."""
        return (self._booking.keys, self._booking.entry.ticket) if self._booking else ([], math.inf)

    def _available(self, balance: Balance) -> Sizes:
        return balance.available(*self._standing)

    async def _plan(self, measured: Measured, balance: Balance, settled_by: float) -> _Plan:
        plan = await self._plan_with(measured, balance, [])
        if (gains := balance.coming_back()) and anyio.current_time() < settled_by:
            hoped = await self._plan_with(measured, balance, gains)
            return plan._replace(is_settled=_merit(measured, hoped) == _merit(measured, plan))
        return plan

    async def _plan_with(self, measured: Measured, balance: Balance, gains: list[Sizes]) -> _Plan:
        available = Counter(self._available(balance))
        for gain in gains:
            available.update(gain)
        fits = measured.fits(plus(available))
        if fits or not self._evictable:
            return _Plan(balance, plus(available), fits, [])
        held = await self._books.held_by_servers(balance)
        # One that has begun to stop is another start's victim, or will soon be gone anyway.
        running = [each for each in self._evictable if each.booking.entry.kind == "running"]
        entries = (each.booking.entry for each in running)
        freed = [balance.freed_by(entry, held.get(entry.key)) for entry in entries]

        def needs(pools: Sizes) -> Sizes:
            return bytes_by_pool(measured.fit(pools), balance.report)

        chosen = choose_victims(available, freed, measured.fits, needs)
        after = plus(available, (freed[at] for at in chosen))
        return _Plan(balance, after, bool(chosen), [running[at] for at in chosen])

    async def _worded(self, measured: Measured, plan: _Plan) -> Fit:
        if plan.fits:
            fit = measured.fit(plan.available)
            if not plan.victims:
                return fit
            pids = [victim.pid for victim in plan.victims]
            first = f"These servers have to stop first: pid {', '.join(map(str, pids))}."
            return fit.replace(evict=pids, message=f"{fit.message} {first}")
        fit = measured.fit(plan.available, await self._books.processes())
        pools = [device.id for device in fit.devices] or [HOST]
        claimants = plan.balance.name_claimants(pools, *self._standing)
        return fit.replace(message=f"{fit.message} {claimants}".rstrip())

    def _queue(self, measured: Measured, balance: Balance, seconds: float) -> None:
        """Ask for the whole need on every card that could serve, since any may come free first."""
        booking, report = self._booking, balance.report
        if not booking or seconds <= 0 or not measured.fits(balance.totals()):
            return
        alone = measured.fit(balance.totals())
        needs = bytes_by_pool(alone, report)
        whole = sum(device.needed_bytes for device in alone.devices)
        cards = [device.id for device in alone.devices]
        if cards and self._request.devices is None:
            cards = [device.id for device in preferred(report.devices)]
        if not booking.entry.patient_until:
            log("INFO", "waiting for memory")
        booking.queue(needs | dict.fromkeys(cards, whole), seconds)

    async def _wait_for_room(self, measured: Measured, deadline: float) -> Balance:
        """Looks without the lock, so that a long queue does not keep others from it."""
        assert self._booking
        relisted = anyio.current_time()
        balance = await self._books.balance()
        while (patience := deadline - anyio.current_time()) > 0:
            if (await self._plan_with(measured, balance, [])).fits:
                break
            ticket = self._booking.entry.ticket
            ahead = sum(e.kind == "queued" and e.ticket < ticket for e in balance.entries)
            await anyio.sleep(min(_POLL_SECONDS * (2 + 2 * ahead), 1, patience))
            if relist := anyio.current_time() > relisted + _RELIST_SECONDS:
                relisted = anyio.current_time()
            balance = await self._books.balance(relist)
        return balance

    async def _evict(self, victims: Sequence[Launch]) -> Balance:
        assert self._booking
        for victim in victims:
            log("INFO", f"evicting {victim.booking.entry.model} (pid {victim.pid})")
        for victim in victims:
            await victim.ended.wait()
        # A driver may take a while to show the memory as free.
        deadline = anyio.current_time() + _SETTLE_SECONDS
        while True:
            balance = await self._books.balance()
            is_back = balance.lacking(self._booking.entry.sizes, self._available(balance)) is None
            if is_back or anyio.current_time() > deadline:
                return balance
            await anyio.sleep(_POLL_SECONDS)


def _merit(measured: Measured, plan: _Plan) -> object:
    """What makes one answer better than another."""
    if not plan.fits:
        return None
    fit = measured.fit(plan.available)
    return plan.victims, fit.offloaded_bytes, fit.ctx_size, len(fit.devices)
