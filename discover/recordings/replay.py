"""Opens a saved recording, or any llama-server log."""

import json
import os
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

from discover import _deferred
from discover.interpret.parse.facts import UNDO_TYPOGRAPHY
from discover.interpret.parse.history import History
from discover.interpret.parse.lines import Lines
from discover.interpret.report import interpret, interpret_log
from discover.records.errors import InputError
from discover.records.report import Report
from discover.records.text import MIB

MAX_RECORDING = 16 * MIB
MAX_LOG = 512 * MIB
_CHUNK = 256 * 1024
# One pasted from a bug report has prose and a code fence around it.
_RECORDING = re.compile(r'^\{(?=\s*"format_version")|\A\s*\{(?=\s*\n|.*"format_version")', re.M)


def replay(path: str | os.PathLike[str]) -> Report:
    """The report for a recording or a log. Runs nothing and touches no driver."""
    try:
        with open(path, "rb") as file:
            return replay_stream(file, os.fspath(path))
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def replay_stream(file: IO[bytes], name: str) -> Report:
    try:
        head = file.read(_CHUNK)
        encoding = json.detect_encoding(head)
        if found := _RECORDING.search(head.decode(encoding, errors="replace")):
            data = b"".join(_chunks(head, file, MAX_RECORDING, "recording"))
            text = data.decode(encoding, errors="replace")[found.start() :]
            document = text.translate(UNDO_TYPOGRAPHY).partition("\n```")[0]
            return interpret(_deferred.documents.parse_recording(document))
        return interpret_log(_history(_chunks(head, file, MAX_LOG, "log"), encoding))
    except InputError as error:
        raise InputError(f"{name} {error}") from None


def _history(chunks: Iterator[bytes], encoding: str) -> History:
    lines, history = Lines(encoding), History()
    for chunk in chain(chunks, [b""]):
        history.read(lines.feed(chunk))
    history.end_run()
    if not history.summary.recognised:
        raise InputError(
            "holds no llama.cpp output about devices; "
            "save that of `llama-server --verbose --list-devices`, with its stderr"
        )
    if history.summary.has_broken_row:
        raise InputError("has device rows that are wrapped or run together; give each one line")
    return history


def _chunks(head: bytes, file: IO[bytes], limit: int, kind: str) -> Iterator[bytes]:
    size = os.fstat(file.fileno()).st_size  # zero for a pipe, which has to be counted
    chunk, received = head, 0
    while chunk:
        received += len(chunk)
        if max(size, received) > limit:
            raise InputError(f"is larger than {limit // MIB} MiB, the limit for a {kind}")
        yield chunk
        chunk = file.read(_CHUNK)
