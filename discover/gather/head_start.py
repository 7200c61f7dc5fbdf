"""The order in which a cold scan's work gets the CPU.

`--list-devices` takes longest, and drivers start one process at a time, so it goes first. Our own
slow imports run beside it. With few cores, the other two steps wait until it has had time to load
its libraries, or all would finish last together.
"""

import os

import anyio

from discover import _deferred
from discover._tasks import in_thread

_SECONDS, _SECONDS_ON_FEW_CORES = 0.02, 0.12
_CORES_FOR_ALL = 4  # three children and our own imports


class HeadStart:
    def __init__(self) -> None:
        self._list_began, self._list_ended = anyio.Event(), anyio.Event()

    async def import_meanwhile(self) -> None:
        await self._list_began.wait()
        await in_thread(_deferred.prepare)

    def list_began(self) -> None:
        self._list_began.set()

    def list_ended(self) -> None:
        self._list_began.set()
        self._list_ended.set()

    async def give_way(self) -> None:
        has_few_cores = (os.cpu_count() or 1) < _CORES_FOR_ALL
        with anyio.move_on_after(_SECONDS_ON_FEW_CORES if has_few_cores else _SECONDS):
            await self._list_ended.wait()
