"""The order in which a cold scan's work gets the CPU.

`--list-devices` takes longest, and drivers start one process at a time, so it goes first. Our own
slow imports run while it waits for the driver. With few cores, the other two steps wait for one of
those to end, or all would finish last together.
"""

import os

import anyio

from discover import _deferred
from discover._tasks import in_thread

_SECONDS = 0.02
_CORES_FOR_ALL = 4  # three children and our own imports


class HeadStart:
    def __init__(self) -> None:
        self._list_began, self._core_freed = anyio.Event(), anyio.Event()

    async def import_meanwhile(self) -> None:
        await self._list_began.wait()
        await in_thread(_deferred.prepare)
        self._core_freed.set()

    def list_began(self) -> None:
        self._list_began.set()

    def list_ended(self) -> None:
        self._list_began.set()
        self._core_freed.set()

    async def give_way(self) -> None:
        await anyio.sleep(_SECONDS)
        if (os.cpu_count() or 1) < _CORES_FOR_ALL:
            await self._core_freed.wait()
