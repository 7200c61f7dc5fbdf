"""What one run showed, and the devices that come of it."""

from dataclasses import dataclass, replace
from functools import cached_property

from discover import backends
from discover.backends.base import Backend, Build, Refusal, Trouble
from discover.interpret.parse.failures import Failure
from discover.interpret.parse.log import Log
from discover.interpret.parse.rows import Row
from discover.records.recording import Batch, Driver, GgmlDevice, Library, Recording, VariantRun
from discover.records.report import Device, Problem, Rejected


@dataclass(frozen=True)
class Candidate:
    """A device as one run saw it, before runs and backends are weighed against each other."""

    device: Device
    key: str  # of its row
    driver: str | None = None  # one backend may show a card once for each of its drivers
    refusal: Refusal | None = None
    busy: bool = False
    problems: tuple[Problem, ...] = ()

    @property
    def backend(self) -> Backend:
        return backends.named(self.device.backend)

    def with_device(self, **changes: object) -> "Candidate":
        return replace(self, device=self.device.replace(**changes))


def rejected(device: Device, refusal: Refusal) -> Rejected:
    message = f"{device.label} {refusal.reason}."
    return Rejected(device=device, code=refusal.code, message=message, fix=refusal.fix)


def problem(trouble: Trouble, device_id: str | None = None) -> Problem:
    return Problem(**trouble._asdict(), device_id=device_id)


@dataclass(frozen=True)
class RunEvidence:
    recording: Recording
    run: VariantRun
    log: Log

    @cached_property
    def listed_in_full(self) -> bool:
        """A server that printed its whole list has answered, however it then ended."""
        listing = self.run.listing
        if not (self.log.has_list or self.log.listed):
            return False
        if listing is None or listing.succeeded:
            return True
        whole = self.log.is_whole_list(self.run.findings)
        return whole and listing.ending != "flooded" and not self.log.ending.no_room

    @property
    def no_room(self) -> Failure | None:
        """The failure of a list that a full card aborted. A scan allocates nothing else."""
        of_batches = (no_room_in(batch) for batch in self.run.batches)
        first = None if self.listed_in_full else self.log.ending.no_room
        return first or next(filter(None, of_batches), None)

    @property
    def probe_ran_through(self) -> bool:
        return self.run.probe is not None and self.run.findings.complete

    @cached_property
    def rows(self) -> dict[str, Row]:
        """The devices that the server has. Without its list, the probe and the log stand in."""
        rows = self.log.listed
        if not self.listed_in_full:
            probed = {each.name: _row_of(each) for each in self.run.findings.gpus}
            rows = probed | self.log.device_info | rows
        return {key: self.log.with_detail(row) for key, row in self._completed(rows).items()}

    def library(self, backend: Backend | None) -> Library | None:
        builtin = self.recording.installation.builtin if self.recording.installation else ()
        loaded = filter(None, (self.run.variant, *builtin))
        return next((each for each in loaded if backend and each.backend == backend.name), None)

    def answer(self, backend: Backend) -> Driver | None:
        """The cards that the backend's driver lets us use, in its order, if the probe asked it."""
        answer, recording = self.run.findings.drivers.get(backend.name), self.recording
        if answer is None:
            return None
        withheld = backend.withheld(answer, recording.machine, recording.environment)
        return replace(answer, cards=answer.cards + withheld)

    def build(self, backend: Backend) -> Build:
        findings, recording = self.run.findings, self.recording
        answers = (findings.drivers.get(backend.name), backend.driver_in(recording.machine))
        return Build(
            library=self.library(backend),
            driver=next((each for each in answers if each and each.cuda_version), Driver()),
            archs=findings.features.get(backend.name, {}).get("ARCHS") or self.log.archs,
            environment=recording.environment,
            platform=recording.platform,
        )

    def _completed(self, listed: dict[str, Row]) -> dict[str, Row]:
        """Where no one process can list all of a backend's cards, the driver's answer has them."""
        rows = dict(listed)
        for name, shown in self.run.findings.drivers.items():
            answer = self.answer(backends.named(name)) or shown
            in_batches = any(batch.backend == name for batch in self.run.batches)
            if f"{name}0" in listed and (in_batches or answer != shown):
                for index, card in enumerate(answer.cards):  # each goes last, so they are in order
                    key = f"{name}{index}"
                    rows[key] = rows.pop(key, Row(key, card.name or ""))
        return rows


def no_room_in(batch: Batch) -> Failure | None:
    failure = Log().read(batch.listing.stderr).ending.no_room
    if failure is None or failure.device is None:
        return failure
    return replace(
        failure, device=f"{batch.backend}{batch.first_index + Row(failure.device).index}"
    )


def _row_of(device: GgmlDevice) -> Row:
    if memory := device.memory:
        return Row(device.name, device.description, memory.total_bytes, memory.free_bytes)
    return Row(device.name, device.description)
