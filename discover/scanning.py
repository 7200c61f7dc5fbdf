"""One scan, in order: find the server, try the cache, gather the evidence, interpret it.

Until the first child has started, slow imports are reached only through `_deferred`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from discover import _deferred
from discover._log import log
from discover._tasks import in_thread, task_group
from discover.gather.locate import locate
from discover.gather.options import AnyPath, ScanOptions
from discover.interpret.variables import worth_recording
from discover.recordings.cache import CacheEntry
from discover.recordings.files import cache_folder
from discover.records.errors import DiscoveryError
from discover.records.recording import Installation, Machine, Recording
from discover.sources.lane import PATIENCE
from discover.sources.sensors import Sensors

if TYPE_CHECKING:
    from discover.records.report import Problem, Report

T = TypeVar("T")
_GRACE_AFTER_CHILDREN = 5.0  # seconds; they have woken the driver, so NVML cannot be far behind
# These can clear up with no change that the cache would notice.
_PASSING = {"server_failed", "timeout", "probe_failed", "device_busy", "device_lost", "nvml_failed"}


async def scan(
    *,
    lib_dirs: AnyPath | Iterable[AnyPath] = (),
    llama_server: AnyPath | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
    cache: bool = True,
) -> Report:
    """Find the GPUs that llama-server can use. Raises DiscoveryError if it cannot tell.

    `env` overrides the environment of every child. `timeout` is in seconds, for the whole scan.
    """
    options = ScanOptions.create(lib_dirs, llama_server, env, timeout, cache)
    async with aclosing(Sensors()) as sensors:
        return await Scan(options, sensors).report()


async def with_holders(report: Report, sensors: Sensors, earlier: Sequence[Problem] = ()) -> Report:
    """Process names are private and soon out of date, so they are in no recording."""
    if not _deferred.capacity.newly_busy(report, earlier):
        return report
    return _deferred.capacity.naming_holders(report, await sensors.holders())


class Scan:
    def __init__(self, options: ScanOptions, sensors: Sensors) -> None:
        self._options, self._sensors = options, sensors
        self._environment = options.environment()
        self._deadline = anyio.current_time() + options.timeout
        # A driver that is slow for NVML is as slow for the server, so it is worth waiting for.
        # One that is stuck must leave the server the other half of the time.
        self._slow_start_ends = self._deadline - options.timeout / 2

    async def report(self, fresh: bool = False) -> Report:
        """With `fresh`, the cache is written but not read."""
        found, entry = await self._locate(self._options.cache)
        report = None
        if entry and entry.exists and not fresh:
            report = await self._from_cache(entry)
        if report is None:
            recording = await self._gather(found)
            report = _deferred.report.interpret(recording)
            if entry and _worth_caching(recording, report):
                await self._try_cache(entry.store, recording)
        report = report.replace(env_overrides=self._options.overrides)
        return await with_holders(report, self._sensors)

    async def record(self) -> Recording:
        found, _ = await self._locate(use_cache=False)
        return await self._gather(found)

    async def _locate(self, use_cache: bool) -> tuple[Installation, CacheEntry | None]:
        options, environment = self._options, self._environment
        given = filter(None, (options.llama_server, *options.lib_dirs))
        places = ", ".join(given) or "the folders on PATH"
        impostors: list[str] = []
        while True:
            found = await self._read(places, locate, options, environment, impostors)
            entry = await self._cache_entry(found) if use_cache else None
            is_known = not found.subcommand or (entry and entry.exists)
            if is_known or await self._is_llama_cpp(found):
                return found, entry
            impostors.append(found.server)

    async def _is_llama_cpp(self, found: Installation) -> bool:
        question = found, self._environment, self._options.platform, self._deadline
        return await _deferred.unified.is_llama_cpp(*question)

    async def _cache_entry(self, found: Installation) -> CacheEntry | None:
        if not (folder := cache_folder()):
            return None
        question = found, self._options, self._environment, self._sensors.root
        return await self._try_cache(CacheEntry, folder, *question)

    async def _from_cache(self, entry: CacheEntry) -> Report | None:
        await self._machine_while(in_thread(_deferred.prepare))
        machine = await self._once_started(math.inf)
        if not (recording := await in_thread(entry.load, machine)):
            return None
        log("DEBUG", "reusing a cached scan")
        report = _deferred.report.interpret(recording)
        return _deferred.memory.from_cache(report, await self._sensors.readings())

    async def _gather(self, found: Installation) -> Recording:
        places = ", ".join(library.folder for library in found.variants) or found.folder
        reading = self._read(places, _read_libraries, found, self._environment)
        machine, installation = await self._machine_while(reading)

        platform = self._options.platform
        runs, neighbours = await _deferred.children.run_children(
            installation, machine, self._sensors, self._environment, platform, self._deadline
        )
        machine = await self._once_started(_GRACE_AFTER_CHILDREN)
        readings = await self._sensors.readings()
        return Recording(
            platform=platform,
            environment=worth_recording(platform, self._environment),
            installation=installation,
            machine=machine,
            readings=readings,
            disturbances=neighbours.disturbances(readings.pools),
            runs=runs,
        )

    async def _machine_while(self, work: Coroutine[Any, Any, T]) -> tuple[Machine, T]:
        async with task_group() as tasks:
            task = tasks.create_task(work)
            machine = await self._sensors.machine(min(PATIENCE, self._options.timeout / 4))
        return machine, task.return_value

    async def _once_started(self, at_most: float) -> Machine:
        left = self._slow_start_ends - anyio.current_time()
        return await self._sensors.started(min(left, at_most))

    async def _read(self, places: str, function: Callable[..., T], *args: object) -> T:
        """Files may lie on a mount that never answers."""
        with anyio.CancelScope(deadline=max(self._deadline, anyio.current_time() + PATIENCE)):
            return await in_thread(function, *args)
        raise DiscoveryError.from_problem(
            "timeout",
            f"The files in {places} could not be read in time.",
            "Check the disk or mount that holds them; if it is only slow, raise --timeout.",
        )

    async def _try_cache(self, function: Callable[..., T], *args: object) -> T | None:
        """A scan can do without a cache whose folder does not answer."""
        with anyio.move_on_after(self._options.timeout / 4):
            return await in_thread(function, *args)
        return None


def _read_libraries(found: Installation, environment: Mapping[str, str]) -> Installation:
    return _deferred.libraries.read_libraries(found, environment)


def _worth_caching(recording: Recording, report: Report) -> bool:
    return (
        bool(report.devices)
        and all(device.has_live_memory for device in report.devices)
        and not any(map(_deferred.steps.driver_misbehaved, recording.runs))
        and not any(problem.code in _PASSING for problem in report.problems)
    )
