"""One llama-server, from its start to its end.

It runs in a task of the Supervisor's, so whoever started it may be cancelled, and any task may
stop it.
"""

import signal
import time
from contextlib import suppress
from dataclasses import replace

import anyio

from discover._tasks import in_thread, task_group
from discover.interpret.explain.endings import describe_ending
from discover.interpret.pools import HOST
from discover.planning.needs import mapped_bytes
from discover.process.child import Command, supervise
from discover.records.audit import Audit
from discover.records.errors import DiscoveryError, InsufficientMemoryError, LaunchError
from discover.records.fit import Fit
from discover.records.recording import ChildRun
from discover.records.report import Problem, Report
from discover.serving.address import Address
from discover.serving.booking import Booking
from discover.serving.books import Books
from discover.serving.confirm import audit, confirm_placement, held_after, shares_of
from discover.serving.health import is_healthy
from discover.serving.loading import Loading
from discover.serving.options import LaunchOptions
from discover.serving.output import Output

_POLL_SECONDS = 0.05
_LOG_LAG_SECONDS = 0.5  # the server's log is written by a thread that may fall behind
_AUDIT_SECONDS = 1.5  # a scan, or another program, may have a context on the card for a moment
_KILLED = -getattr(signal, "SIGKILL", signal.SIGTERM)


class Launch:
    def __init__(
        self,
        books: Books,
        booking: Booking,
        fit: Fit,
        report: Report,
        address: Address,
        options: LaunchOptions,
    ) -> None:
        self._books, self._options = books, options
        self.booking, self.fit, self.address = booking, fit, address
        self._shares = shares_of(fit, report)
        self._loading = Loading(books, booking, fit, self._shares, options.load_timeout)
        self._output = Output(
            {share.child_name: share.device for share in self._shares},
            options.echo_log,
            lambda: self._loading.logged(self._output.load),
        )
        self._limit = anyio.CancelScope()
        self._status: int | None = None
        self.pid = 0  # until it has started
        self._has_begun = anyio.Event()  # or has failed to
        self._percent = 0
        self.ended = anyio.Event()
        self.ending = ChildRun("stopped")  # it has a status only if the server ended by itself
        self.returncode: int | None = None

    @property
    def failure(self) -> Problem | None:
        if not self.ending.status:
            return None
        ended = f"llama-server {describe_ending(self.ending)}."
        if cause := self._output.failures.problem():
            return cause.replace(message=f"{ended} {cause.message}")
        return Problem(
            code="server_failed",
            message=f"{ended} It logged no cause that we know.",
            fix="Its log may hold prompts, so we keep none. To see it, add --echo-log.",
        )

    async def run(self, command: Command) -> None:
        """Runs until the server ends, is stopped, or this is cancelled."""
        try:
            self.ending = await supervise(
                command, self._output.hear, self._limit, self._started, self._reaped
            )
            with suppress(DiscoveryError):  # so that the latest reading is without the server
                await self._books.inventory.refresh(relist=False)
        finally:
            # One that is stuck in a driver cannot be reaped, but it has been killed.
            self.returncode = _KILLED if self._status is None else self._status
            self.booking.end()
            self._has_begun.set()
            self.ended.set()

    def begin_stopping(self) -> None:
        self.booking.stopping()
        self._limit.cancel()

    async def stop(self) -> None:
        self.begin_stopping()
        await self.ended.wait()

    async def become_ready(self) -> tuple[Report, list[Audit]]:
        """Wait for the load, and check it. Returns the reading that the audits used."""
        await self._has_begun.wait()
        self._check_alive()
        async with task_group() as tasks:
            tasks.start_soon(self._loading.follow, self._output.load)
            await self._until_it_answers()
            tasks.cancel_scope.cancel()
        loaded_at, load = time.time(), self._output.load
        confirm_placement(self.fit, self._shares, load)
        if not self.address.is_any_port and await in_thread(self.address.is_shared):
            raise LaunchError(f"Another server took {self.address.url} at the same moment.")
        after, audits = await self._audit()
        self._check_alive()
        held = held_after(self.fit, self._shares, load)
        self.booking.ready(held, {HOST: mapped_bytes(self.fit)}, loaded_at)
        return after, audits

    def _started(self, pid: int) -> None:
        self.pid = pid
        self.booking.started(pid)
        self._has_begun.set()

    def _reaped(self, status: int | None) -> None:
        self._status = status
        self.booking.stopping()

    async def _until_it_answers(self) -> None:
        loaded, has_heard = self._output.loaded, False
        while True:
            self._check_alive()
            if self._loading.stall.is_stalled:
                raise self._stall_error()
            self._report_progress()
            with anyio.move_on_after(_POLL_SECONDS):  # cut short, once, by the log's word
                await (anyio.sleep_forever() if has_heard else loaded.wait())
            has_heard = loaded.is_set()
            if await is_healthy(self.address) and await self._is_our_answer():
                self._output.close_load()
                return

    async def _is_our_answer(self) -> bool:
        """A server binds before it loads, so its own word that it has loaded is proof."""
        with anyio.move_on_after(_LOG_LAG_SECONDS):
            await self._output.loaded.wait()
            return True
        return await in_thread(self.address.is_held_by, self.pid)

    def _report_progress(self) -> None:
        read = 100 * self._loading.bytes_read // max(self._options.model_bytes, 1)
        self._percent = max(self._percent, min(self._output.dots, 100), min(read, 99))
        self._options.progress(self._percent)

    async def _audit(self) -> tuple[Report, list[Audit]]:
        deadline = anyio.current_time() + _AUDIT_SECONDS
        while True:
            after = await self._books.inventory.refresh(relist=False)
            try:
                return after, [audit(self.fit, s, self._output.load, after) for s in self._shares]
            except InsufficientMemoryError as refusal:
                if anyio.current_time() > deadline:
                    refusal.fit = self.fit
                    raise
            await anyio.sleep(_POLL_SECONDS)

    def _check_alive(self) -> None:
        if self.ended.is_set():
            raise self._load_error()

    def _stall_error(self) -> LaunchError:
        message = (
            f"llama-server made no progress for {self._options.load_timeout:g} s while loading "
            "the model, so we stopped it. To allow longer, raise --load-timeout."
        )
        lines = self._output.load.last_lines
        return LaunchError(f"{message} Its last line was: {lines[-1]}" if lines else message)

    def _load_error(self) -> DiscoveryError:
        ending = self.ending
        if ending.ending == "exited":
            ending = replace(ending, stderr=tuple(self._output.load.last_lines))
        message = f"While loading the model, llama-server {describe_ending(ending)}."
        if any("couldn't bind" in line for line in ending.stderr):
            several = len(self.address.hosts) > 1
            hint = ", or this build takes only one --host" if several else ""
            message += f" It could not listen at {self.address.url}: the address is taken{hint}."
        if not (cause := self._output.failures.problem()):
            return LaunchError(message)
        message, report = f"{message} {cause.message} {cause.fix}", Report(problems=[cause])
        if cause.code == "out_of_memory":
            return InsufficientMemoryError(message, report, fit=self.fit)
        return LaunchError(message, report)
