"""Gathers what one run of llama.cpp printed: its devices, its backends and how it failed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from discover import backends
from discover.backends.lines import Says
from discover.interpret.parse.facts import Fact, Facts
from discover.interpret.parse.failures import FailureReader
from discover.interpret.parse.rows import Row, listed_row, ollama_row, row_from
from discover.records.errors import InputError
from discover.records.recording import Findings, VariantRun
from discover.records.text import path_parts

MAX_DEVICES = 1024
_MAX_REASONS = 32
_ANOTHER_ROW = re.compile(r" +\w+: .*MiB free\)")
# `CUDA : ARCHS = 750,800` from llama.cpp, and `CUDA.0.ARCHS=750,800` from Ollama.
_ARCHS = re.compile(r"(?: : ARCHS = |\.\d\.ARCHS=)([\d,]+)")


@dataclass
class Log:
    recognised: bool = False
    has_list: bool = False
    has_broken_row: bool = False
    listed: dict[str, Row] = field(default_factory=dict)  # by name
    device_info: dict[str, Row] = field(default_factory=dict)
    details: dict[str, Row] = field(default_factory=dict)  # from start-up lines, by place
    in_use: set[str] = field(default_factory=set)  # the places that a model was given
    headers: set[str] = field(default_factory=set)  # backends that announced their devices
    backends: set[str] = field(default_factory=set)  # those, and any that system_info names
    archs: str | None = None
    free_is_total: set[str] = field(default_factory=set)  # by backend
    start_failures: dict[str | None, list[str]] = field(default_factory=dict)  # None: the server
    ending: FailureReader = field(default_factory=FailureReader)
    config_file: str | None = None

    def read(self, lines: Iterable[str]) -> "Log":
        for fact in Facts().read(lines):
            self.take(fact)
        return self

    def take(self, fact: Fact) -> None:
        self.recognised |= fact.says not in (Says.NEW_RUN, Says.LOADED)
        backend = fact.backend.name if fact.backend else None
        match fact.says:
            case Says.LIST:
                self.has_list = True
            case Says.LISTED:
                self._take_listed(fact)
            case Says.ROW_END:
                self.has_broken_row |= self.has_list
            case Says.OLLAMA_DEVICE:
                self.has_list = True
                row = ollama_row(fact, list(self.listed.values()))
                keep(self.listed, row.name, row)
            case Says.HEADER if backend:
                self.headers.add(backend)
                self.backends.add(backend)
            case Says.DEVICE | Says.IN_USE:
                self._take_detail(fact)
            case Says.FREE_IS_TOTAL if backend:
                self.free_is_total.add(backend)
            case Says.SYSTEM_INFO:
                sections = re.findall(r"\b(\w{1,20}) : ", fact.match.string)
                self.backends.update(backends.named(name).name for name in sections)
                self.add_archs(*_ARCHS.findall(fact.match.string))
            case Says.START_FAILURE:
                self.add_start_failure(backend, fact.match["reason"])
            case Says.LOAD_FAILURE:
                path = fact.match["path"]
                if owner := _owner_of(path):
                    self.add_start_failure(owner, fact.match["reason"] or f"{path} did not load")
            case Says.CONFIG_FILE:
                self.config_file = fact.match["path"]
            case _:
                self.ending.take(fact)

    def with_detail(self, row: Row) -> Row:
        """A listed row, with what the start-up lines add if they are of the same card."""
        detail = self.details.get(row.place)
        return detail.updated(row) if detail and detail.agrees_with(row) else row

    def is_whole_list(self, findings: Findings) -> bool:
        """Whether a list is complete, judged without waiting for the server to exit.

        Rows reach a pipe together, when the server flushes them. A device that the probe or a
        start-up line shows, and the list lacks, means that this server does not work that way.
        """
        expected = {device.name for device in findings.gpus}
        has_ended = bool(self.listed or findings.devices)
        announced = self.details.keys() <= {row.place for row in self.listed.values()}
        return self.has_list and has_ended and announced and expected <= self.listed.keys()

    def add_archs(self, *lists: str) -> None:
        """A card that any variant in the log can use is usable, so the lists add up."""
        entries = ",".join([self.archs or "", *lists]).split(",")
        self.archs = ",".join(list(dict.fromkeys(filter(None, entries)))[:256]) or None

    def add_start_failure(self, backend: str | None, reason: str) -> None:
        reasons = self.start_failures.setdefault(backend, [])
        if reason not in reasons and len(reasons) < _MAX_REASONS:
            reasons.append(reason)

    def _take_listed(self, fact: Fact) -> None:
        found = listed_row(fact)
        if _ANOTHER_ROW.match(fact.match.string, fact.match.end()):
            self.has_broken_row = True
        elif found is None:  # the row's beginning is on the line above
            self.has_broken_row |= self.has_list
        else:
            row, is_info = found
            keep(self.device_info if is_info else self.listed, row.name, row)

    def _take_detail(self, fact: Fact) -> None:
        name, index = fact.text("name"), fact.text("index")
        if name is None and fact.backend and index:
            name = f"{fact.backend.name}{int(index)}"
        elif name is None and fact.backend:
            own = [row.name for row in self.details.values() if row.backend is fact.backend]
            name = own[-1] if own else fact.backend.name
        row = row_from(fact, name or "")
        earlier = self.details.get(row.place)
        is_same = earlier and earlier.agrees_with(row)
        keep(self.details, row.place, earlier.updated(row) if earlier and is_same else row)
        if fact.says is Says.IN_USE:
            self.in_use.add(row.place)


def keep(rows: dict[str, Row], key: str, row: Row) -> None:
    rows[key] = row
    if len(rows) > MAX_DEVICES:
        raise InputError(f"names more than {MAX_DEVICES} devices")


def read_run(run: VariantRun) -> Log:
    """The steps of one scan are three views of one run."""
    log = Log()
    for step in (run.start, run.probe, run.listing):
        if step:
            log.read([*step.stderr, *step.stdout])
    for path, reason in run.findings.load_errors.items():
        log.add_start_failure(_owner_of(path), reason)
    for batch in run.batches:
        for row in Log().read(batch.listing.stdout).listed.values():
            if row.backend.name == batch.backend:  # that process numbered them from 0
                name = f"{batch.backend}{batch.first_index + row.index}"
                keep(log.listed, name, replace(row, name=name))
    return log


def _owner_of(library_path: str) -> str | None:
    backend = backends.of_library(path_parts(library_path)[-1])
    return backend.name if backend else None
