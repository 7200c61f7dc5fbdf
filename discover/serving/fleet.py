"""A Supervisor's servers: the steps of a start, in order, and the list of those that run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup

from discover import _deferred
from discover._log import log
from discover._tasks import in_thread
from discover.interpret.launch import select_devices
from discover.planning.planner import Planner
from discover.planning.request import Request
from discover.records.errors import InputError
from discover.records.fit import Fit
from discover.serving.address import Address
from discover.serving.admission import Admission
from discover.serving.booking import Booking
from discover.serving.books import Books
from discover.serving.claims import Claim, Loan
from discover.serving.command import server_command
from discover.serving.options import LaunchOptions
from discover.serving.server import Server
from discover.telemetry.heartbeat import Heartbeat

if TYPE_CHECKING:
    from discover.serving.launch import Launch

_BEAT_SECONDS = 60


class Fleet:
    def __init__(self, books: Books, planner: Planner, tasks: TaskGroup) -> None:
        self._books, self._planner, self._tasks = books, planner, tasks
        self._servers: list[Server] = []
        self._is_beating = False

    @property
    def servers(self) -> list[Server]:
        self._servers = [server for server in self._servers if server.returncode is None]
        return list(self._servers)

    async def fit(self, request: Request, evictable: Iterable[Server]) -> Fit:
        return await Admission(self._books, self._planner, request, self._ours(evictable)).fit()

    async def start(
        self,
        request: Request,
        evictable: Iterable[Server],
        claim: Claim | None,
        port: int,
        wait: float,
        options: LaunchOptions,
    ) -> Server:
        victims = self._ours(evictable)
        address = await in_thread(Address.choose, port, request.args)
        loan = Loan(claim, self._books) if claim else None
        booking, launch = Booking(self._books.ledger, request.model.path, loan), None
        try:
            address = await booking.arrive(address)
            admission = Admission(self._books, self._planner, request, victims, booking)
            fit, report = await admission.admit(wait)
            assert fit.launch
            build = await self._planner.build(report)
            command = server_command(report, fit.launch, build.log_flags, request, address)
            address.remove_dead_sockets()
            log("INFO", fit.message)
            self._books.ledger.check_open()
            launch = _deferred.launch.Launch(self._books, booking, fit, report, address, options)
            self._tasks.start_soon(launch.run, command)
            after, audits = await launch.become_ready()
        except BaseException:
            if launch:  # which ends the booking once its child has gone
                with anyio.CancelScope(shield=True):
                    await launch.stop()
            else:
                booking.end()
            raise
        devices = [select_devices(after, planned.id)[0] for planned in fit.devices]
        self._servers = [*self.servers, Server(launch, devices, audits)]
        if not self._is_beating:
            self._is_beating = True
            self._tasks.start_soon(self._beat)
        return self._servers[-1]

    def _ours(self, evictable: Iterable[Server]) -> list[Launch]:
        """Those that still run, once each."""
        servers = list(evictable) if isinstance(evictable, Iterable) else [evictable]
        running = set(self.servers)
        for each in servers:
            if not isinstance(each, Server) or (each.returncode is None and each not in running):
                raise InputError(f"only this Supervisor's servers can be evicted, not {each!r}")
        return [each._launch for each in dict.fromkeys(servers) if each in running]

    async def _beat(self) -> None:
        """One heartbeat, however many servers run."""
        async for _ in Heartbeat(self._books.sensors, _BEAT_SECONDS):
            if not self.servers:
                break
        self._is_beating = False
