"""The scheduler's entry point."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial, wraps
from typing import NamedTuple, ParamSpec, Self

import anyio

from discover._tasks import in_thread
from discover.gather.options import AnyPath, ScanOptions
from discover.interpret.launch import DeviceChoice, select_devices
from discover.inventory import Inventory
from discover.planning.planner import Planner
from discover.planning.request import DEFAULT_RESERVE, Request
from discover.records.errors import InputError
from discover.records.fit import Fit
from discover.records.holder import GpuProcess
from discover.records.report import Device, Report
from discover.records.sample import Sample
from discover.records.values import check_seconds
from discover.serving.books import Books
from discover.serving.claims import Claim, reserve
from discover.serving.fleet import Fleet
from discover.serving.ledger import Ledger
from discover.serving.options import LaunchOptions
from discover.serving.server import Server
from discover.sources.sensors import Sensors
from discover.telemetry.heartbeat import Heartbeat

P = ParamSpec("P")
_LOAD_SECONDS = 120


def _around_a_block(
    start: Callable[P, Awaitable[Server]],
) -> Callable[P, AbstractAsyncContextManager[Server]]:
    @asynccontextmanager
    @wraps(start, assigned=())  # for its signature
    async def serve(*args: P.args, **options: P.kwargs) -> AsyncIterator[Server]:
        """`start`, with all its options, and `stop` when the block ends."""
        server = await start(*args, **options)
        try:
            yield server
        finally:
            with anyio.CancelScope(shield=True):
                await server.stop()

    return serve


class _Open(NamedTuple):
    """The parts that exist only inside the `async with` block."""

    inventory: Inventory
    books: Books
    fleet: Fleet


class Supervisor:
    """Knows a machine's GPUs, and runs servers on them, while its `async with` block lasts.

    It takes the same options as `scan`, and any number of tasks may share it.
    """

    def __init__(
        self,
        *,
        lib_dirs: AnyPath | Iterable[AnyPath] = (),
        llama_server: AnyPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        cache: bool = True,
    ) -> None:
        self._options = ScanOptions.create(lib_dirs, llama_server, env, timeout, cache)
        self._sensors = Sensors()
        self._planner = Planner(self._options.timeout, cache)
        self._stack = AsyncExitStack()
        self._parts: _Open | None = None

    async def __aenter__(self) -> Self:
        self._stack.push_async_callback(self._sensors.aclose)
        tasks = anyio.create_task_group()
        ledger = Ledger(tasks)
        self._stack.callback(ledger.close)  # only once the servers have gone
        await self._stack.enter_async_context(tasks)
        self._stack.callback(tasks.cancel_scope.cancel)
        inventory = Inventory(self._options, self._sensors, tasks)
        books = Books(ledger, inventory, self._sensors)
        self._parts = _Open(inventory, books, Fleet(books, self._planner, tasks))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._parts = None
        await self._stack.aclose()

    @property
    def _open(self) -> _Open:
        if self._parts is None:
            raise RuntimeError("use the Supervisor inside its `async with` block")
        return self._parts

    @property
    def servers(self) -> list[Server]:
        """This Supervisor's running servers, oldest first."""
        return self._parts.fleet.servers if self._parts else []

    async def report(self) -> Report:
        """The latest report. Scans if there is none, or if the last found no device."""
        return await self._open.inventory.report()

    async def refresh(self) -> Report:
        """The same devices, with their free memory as of now."""
        return await self._open.inventory.refresh()

    async def rescan(self) -> Report:
        """Scan again, without the cache."""
        self._planner.forget()
        return await self._open.inventory.rescan()

    def heartbeat(self, interval: float = 60) -> AsyncIterator[list[Sample]]:
        """Sample and log every card now, and then every `interval` seconds."""
        return Heartbeat(self._sensors, interval)

    async def processes(self) -> list[GpuProcess]:
        """Every holder of GPU memory on the machine: by card, the largest first."""
        return await self._open.books.processes()

    def available_bytes(self, device: Device | str) -> int:
        """Free memory in the latest report, less all claims. Zero if that reading failed."""
        if not (report := self._open.inventory.latest):
            raise RuntimeError("there is no report yet: await refresh() first")
        return self._open.books.available_bytes(report, select_devices(report, device)[0])

    def reserve(
        self, size: int | Fit, *, devices: DeviceChoice | None = None
    ) -> AbstractAsyncContextManager[Claim]:
        """Claim `size` bytes on the roomiest device, or all that a Fit needs, or raise at once."""
        return reserve(self._open.books, size, devices)

    async def fit(
        self,
        model: AnyPath,
        *,
        ctx_size: int | str | None = None,
        parallel: int | None = None,
        devices: DeviceChoice | None = None,
        offload: bool = False,
        paging: bool = False,
        args: Sequence[str] = (),
        reserve_bytes: int = DEFAULT_RESERVE,
        evictable: Iterable[Server] = (),
    ) -> Fit:
        """How the model would run and whether it fits, by llama.cpp's own dry run.

        `evictable` lists servers that may go, the most dispensable first. None is stopped here.
        """
        request = await self._request(
            model, ctx_size, parallel, devices, offload, paging, args, reserve_bytes
        )
        return await self._open.fleet.fit(request, evictable)

    async def start(
        self,
        model: AnyPath,
        *,
        ctx_size: int | str | None = None,
        parallel: int | None = None,
        devices: DeviceChoice | None = None,
        offload: bool = False,
        paging: bool = False,
        args: Sequence[str] = (),
        reserve_bytes: int = DEFAULT_RESERVE,
        evictable: Iterable[Server] = (),
        wait: float = 0,
        claim: Claim | None = None,
        port: int = 0,
        load_timeout: float | None = None,
        progress: Callable[[int], object] = lambda percent: None,
        echo_log: bool = False,
    ) -> Server:
        """Fit, claim, evict, launch and audit. The server runs until it or the Supervisor stops.

        `wait` is the seconds to queue for memory; `load_timeout`, those that a load may stall.
        """
        if wait not in (0, math.inf):
            check_seconds("wait", wait)
        load_timeout = _LOAD_SECONDS if load_timeout is None else load_timeout
        check_seconds("load timeout", load_timeout)
        if claim is not None and not isinstance(claim, Claim):
            raise InputError(f"the claim must come from reserve(), not be {claim!r}")
        if claim and devices is None:
            devices = claim.devices or "cpu"
        request = await self._request(
            model, ctx_size, parallel, devices, offload, paging, args, reserve_bytes
        )
        options = LaunchOptions(load_timeout, progress, echo_log, request.model.weight_bytes)
        return await self._open.fleet.start(request, evictable, claim, port, wait, options)

    serve = _around_a_block(start)

    async def _request(
        self,
        model: AnyPath,
        ctx_size: int | str | None,
        parallel: int | None,
        devices: DeviceChoice | None,
        offload: bool,
        paging: bool,
        args: Sequence[str],
        reserve_bytes: int,
    ) -> Request:
        create = partial(
            Request.create,
            model,
            ctx_size=ctx_size,
            parallel=parallel,
            devices=devices,
            offload=offload,
            paging=paging,
            args=args,
            reserve_bytes=reserve_bytes,
            env=self._options.environment(),
        )
        return await in_thread(create)
