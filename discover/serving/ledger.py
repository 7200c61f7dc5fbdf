"""The machine's one record of who has been promised what.

Taking more needs the machine-wide lock, so that nobody comes between a check and its claim.
Giving back needs none, so it cannot block, fail or be cancelled.
"""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import anyio
from anyio.abc import TaskGroup

from discover._log import log
from discover.records.errors import DiscoveryError
from discover.serving.entries import Entry
from discover.serving.folder import VARIABLE, Folder
from discover.serving.pages import (
    DamagedPageError,
    Page,
    close_lock,
    open_lock,
    read_pages,
    try_lock,
)

_LOCK_SECONDS = 30
_CHECK_SECONDS = 0.2  # between an owner's looks at its own page
_MENDING_SECONDS = 2  # that a reader gives an owner to write its page again
_RETRY_SECONDS = 0.002


class Ledger:
    """One Supervisor's view. Its own entries live in memory, and its page is a copy of them."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._tasks = tasks
        self._folder = Folder()
        self._page = Page(self._folder)
        self._turn = anyio.Lock(fast_acquire=True)
        self.own: dict[str, Entry] = {}
        self._is_locked = self._is_watched = self._is_unsaved = False

    def peek(self) -> list[Entry]:
        """Every entry on the machine, without waiting for a damaged page to be mended."""
        with _explained(self._folder):
            return [*read_pages(self._folder, self._page.name), *self.own.values()]

    async def entries(self) -> list[Entry]:
        """Every entry on the machine."""
        self.check_open()
        deadline = anyio.current_time() + _MENDING_SECONDS
        with _explained(self._folder):
            while True:
                try:
                    others = read_pages(self._folder, self._page.name, tidy=self._is_locked)
                    return [*others, *self.own.values()]
                except DamagedPageError:
                    if anyio.current_time() > deadline:
                        raise
                await anyio.sleep(_RETRY_SECONDS)

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Nobody else is granted anything during the block."""
        async with self._turn:
            self.check_open()
            with _explained(self._folder):
                self._folder.make()
                lock = open_lock(self._folder.file("ledger.lock"))
            try:
                await self._acquire(lock)
                self._is_locked = True
                yield
            finally:
                self._is_locked = False
                close_lock(lock)

    def grant(self, entry: Entry, instead_of: str | None = None) -> None:
        """Add or enlarge an entry, inside `locked`. If others cannot be told, it is refused."""
        assert self._is_locked
        self.check_open()
        own = {key: each for key, each in self.own.items() if key != instead_of}
        own[entry.key] = entry
        with _explained(self._folder):
            try:
                self._page.write(own.values())
            except OSError:
                self._save()
                raise
        self.own = own
        if not self._is_watched:
            self._is_watched = True
            self._tasks.start_soon(self._watch_page)

    def amend(self, entry: Entry) -> None:
        """Change an entry in a way that takes nothing more."""
        if self.own.get(entry.key, entry) != entry:
            self.own[entry.key] = entry
            self._save()

    def release(self, key: str, leaving: Entry | None = None) -> None:
        """End an entry, and in the same instant put back the smaller one that it had replaced."""
        if self.own.pop(key, None):
            if leaving:
                self.own[leaving.key] = leaving
            self._save()

    def close(self) -> None:
        self.own = {}
        self._page.close()

    async def _acquire(self, lock: int) -> None:
        with _explained(self._folder):
            with anyio.move_on_after(_LOCK_SECONDS):
                while not try_lock(lock):
                    await anyio.sleep(_RETRY_SECONDS)
                return
            raise OSError(f"a suspended or stuck process has locked it for {_LOCK_SECONDS} s")

    def _save(self) -> None:
        """If this fails, others go on counting the old, larger page until a later try works."""
        self._is_unsaved = True
        with suppress(OSError):
            if self.own:
                self._page.write(self.own.values())
            else:
                self._page.close()
            self._is_unsaved = False

    async def _watch_page(self) -> None:
        while self.own:
            if self._is_unsaved:
                self._save()
            elif not self._page.is_intact():
                self._save()
                log("WARNING", f"our claims in {self._folder.path} were removed or damaged")
            await anyio.sleep(_CHECK_SECONDS)
        self._is_watched = False

    def check_open(self) -> None:
        if self._tasks.cancel_scope.cancel_called:
            raise DiscoveryError("The Supervisor was closed.")


def claimed_bytes() -> dict[str, int]:
    """By pool: what has been promised on this machine and is not yet in a driver's reading."""
    folder, total = Folder(), Counter[str]()
    with _explained(folder):
        for entry in read_pages(folder):
            if entry.kind != "queued":
                total.update(entry.unseen())
    return dict(total)


@contextmanager
def _explained(folder: Folder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = f"Set {VARIABLE} to a writable local folder, the same one for every process."
        if isinstance(error, DamagedPageError):
            fix = "Its owner is alive but has not mended it; try again, or stop that process."
        reason = error.strerror or error
        raise DiscoveryError(
            f"The ledger of claims in {folder.path} cannot be used: {reason}. {fix}"
        ) from None
