"""Keeps measurements and help texts on disk, for as long as nothing that they depend on changes.

An entry's name is a digest of all that it depends on, so a stale one is simply never asked for.
A missing, damaged or unwritable store costs a dry run and nothing else.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from discover import __version__
from discover._log import log
from discover.planning.layout import Layout
from discover.planning.measurement import Buffers, Cache, Measurement, Usage
from discover.recordings.files import cache_folder, digest, read_own, write_atomically
from discover.records.report import Report

_MOST_ENTRIES = 1024
_BUILD_FILE = re.compile(r"(lib)?(ggml|llama|mtmd)")


def build_folders(report: Report) -> tuple[str, ...]:
    folders = [*report.lib_dirs, *(folder for each in report.devices for folder in each.lib_dirs)]
    return tuple(dict.fromkeys(folders))


def build_digest(report: Report) -> str:
    """Changes with our release, the server, its libraries or its settings. Every key holds it."""
    return digest(__version__, report.command, list(_stamps(report)))


def _stamps(report: Report) -> Iterator[object]:
    server = os.path.realpath(report.llama_server or "")
    home = os.path.dirname(server)
    environment = os.environ | report.env_overrides
    settings = environment.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    paths = [
        server,
        *(os.path.join(each, "llama.cpp", "config.ini") for each in ("/etc", settings)),
    ]
    for folder in (home, os.path.join(home, "..", "lib"), *build_folders(report)):
        with suppress(OSError):
            names = sorted(filter(_BUILD_FILE.match, os.listdir(folder)))
            paths += [os.path.join(folder, name) for name in names]
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            yield path, status.st_ino, status.st_size, status.st_mtime_ns


class Store:
    def __init__(self, enabled: bool) -> None:
        home = cache_folder() if enabled else None
        self._folder = home / "plans" if home else None

    def read(self, key: str) -> str | None:
        if not self._folder:
            return None
        checksum, _, text = read_own(self._folder / key).decode(errors="replace").partition("\n")
        return text if checksum == digest(key, text) else None

    def write(self, key: str, text: str) -> None:
        if not self._folder:
            return
        text = text.encode("ascii", "replace").decode()
        try:
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            write_atomically(self._folder / key, f"{digest(key, text)}\n{text}".encode())
            entries = list(self._folder.iterdir())
            if len(entries) > _MOST_ENTRIES:
                min(entries, key=_age).unlink()
        except OSError as error:
            log("DEBUG", f"not keeping a measurement: {error}")

    def read_measurements(self, key: str) -> list[Measurement]:
        try:
            return [_measurement(*each) for each in json.loads(self.read(key) or "[]")]
        except (TypeError, ValueError):
            return []

    def write_measurements(self, key: str, measurements: Sequence[Measurement]) -> None:
        self.write(key, json.dumps(measurements))


def _age(path: Path) -> int:
    return path.stat().st_mtime_ns


def _measurement(
    kinds: Any, layout: Any, ctx_size: int, model: Any, unused: Any, draft: Any, projector: Any
) -> Measurement:
    cuts, experts_from = layout
    return Measurement(
        kinds=tuple(kinds),
        layout=Layout(tuple(cuts), experts_from),
        ctx_size=ctx_size,
        model=_usage(*model),
        unused=tuple(unused),
        draft=draft and _usage(*draft),
        projector=projector and _usage(*projector),
    )


def _usage(cards: Any, host: Any, caches: Any, *settings: Any) -> Usage:
    return Usage(
        tuple(Buffers(*row) for row in cards),
        Buffers(*host),
        tuple(Cache(tuple(layers), *rest) for layers, *rest in caches),
        *settings,
    )
