"""The ledger on disk: a page for each Supervisor that holds anything.

A page is `NAME.page`, which only its owner writes and which is replaced whole. It counts for as
long as its owner has `NAME.lock` locked. The kernel ends that lock with the process, so nothing
depends on process ids, on clocks or on cleaning up after a crash.
"""

import json
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from discover import _deferred
from discover.process.private import close_private, open_private
from discover.serving.entries import Entry
from discover.serving.folder import Folder

T = TypeVar("T")
_FILE = re.compile(r"([0-9a-f]{24})\.(page|lock|[0-9a-f]{8})")
_READABLE_BY_ALL = 0o644  # the folder decides who takes part, not each process's umask


class DamagedPageError(OSError):
    """A living owner's page cannot be read. That owner will write it again."""


class Page:
    """Our own page."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.name = ""
        self._lock: int | None = None
        self._written = b""

    def write(self, entries: Iterable[Entry]) -> None:
        if not self._has_lock():
            self._join()
        text = json.dumps([entry._asdict() for entry in entries]).encode()
        content = b"%08x %s" % (zlib.crc32(text), text)
        draft = self._file(os.urandom(4).hex())
        try:
            with open(draft, "xb") as file:
                file.write(content)
            os.chmod(draft, _READABLE_BY_ALL)
            _despite_sharing(lambda: os.replace(draft, self._file("page")))
        except OSError:
            _remove(draft)
            raise
        self._written = content

    def is_intact(self) -> bool:
        with suppress(OSError):
            return self._has_lock() and _read(self._file("page")) == self._written
        return False

    def close(self) -> None:
        if self._lock is not None:
            _remove(self._file("page"))
            close_lock(self._lock)
            self._lock = None
            _remove(self._file("lock"))

    def _join(self) -> None:
        self.close()
        self._folder.make()
        self.name = os.urandom(12).hex()
        self._lock = open_lock(self._file("lock"))
        if not try_lock(self._lock):
            self.close()
            raise BlockingIOError("another process took our lock")

    def _has_lock(self) -> bool:
        return self._lock is not None and os.path.exists(self._file("lock"))

    def _file(self, suffix: str) -> str:
        return self._folder.file(f"{self.name}.{suffix}")


def read_pages(folder: Folder, besides: str = "", tidy: bool = False) -> list[Entry]:
    """The entries of living owners. Only the holder of the ledger's lock may ask to `tidy`.

    That removes what dead owners left, and insists on a page from every living one. Without the
    lock, a missing page may just belong to an owner that is arriving.
    """
    files: dict[str, list[str]] = {}
    for match in filter(None, map(_FILE.fullmatch, folder.names())):
        files.setdefault(match[1], []).append(match[0])
    files.pop(besides, None)
    entries: list[Entry] = []
    for owner, names in files.items():
        page = f"{owner}.page"
        if not tidy and page not in names:
            continue
        if _is_locked(folder.file(f"{owner}.lock")):
            try:
                entries += _parse(_read(folder.file(page)))
            except FileNotFoundError:
                if tidy:
                    raise DamagedPageError(f"{page} is missing") from None
            except (ValueError, TypeError, AttributeError):
                raise DamagedPageError(f"{page} is damaged") from None
        elif tidy:
            for name in names:
                _remove(folder.file(name))
    return entries


def open_lock(path: str) -> int:
    """Read-only, so that users who share a folder can open each other's."""
    try:
        descriptor = open_private(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, _READABLE_BY_ALL)
    except FileExistsError:
        return open_private(path, os.O_RDONLY)
    with suppress(OSError):
        os.chmod(path, _READABLE_BY_ALL)
    return descriptor


def try_lock(descriptor: int) -> bool:
    return _deferred.filelock.lock_descriptor(descriptor, blocking=False)


def close_lock(descriptor: int) -> None:
    with suppress(OSError):  # Windows may be slow to end a lock that is only closed
        _deferred.filelock.unlock_descriptor(descriptor)
    close_private(descriptor)


def _is_locked(path: str) -> bool:
    try:
        descriptor = _despite_sharing(lambda: open_private(path, os.O_RDONLY))
    except FileNotFoundError:
        return False
    try:
        return not try_lock(descriptor)
    finally:
        close_lock(descriptor)


@lru_cache(maxsize=128)  # most pages are the same from one look to the next
def _parse(content: bytes) -> tuple[Entry, ...]:
    checksum, _, text = content.partition(b" ")
    if int(checksum, 16) != zlib.crc32(text):
        raise ValueError("wrong checksum")
    # A later version may add fields.
    rows = ({k: v for k, v in row.items() if k in Entry._fields} for row in json.loads(text))
    return tuple(Entry(**row) for row in rows)


def _read(path: str) -> bytes:
    with _despite_sharing(lambda: open(path, "rb", buffering=0)) as file:
        return file.read()


def _remove(path: str) -> None:
    with suppress(OSError):  # another user's stays, and counts for nothing
        os.remove(path)


def _despite_sharing(action: Callable[[], T]) -> T:
    """Windows refuses to replace a file that is being read, and the other way round."""
    for _ in range(100 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            return action()
        time.sleep(0.001)
    return action()
