"""Joins one run's device list with its probe, its log and the drivers."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from discover.interpret.backends import CUDA_FAMILY, GPU_BACKENDS, backend_and_index
from discover.interpret.identity import bare_uuid, similar
from discover.interpret.log import Log, Row
from discover.interpret.variables import VULKAN_MASK
from discover.interpret.verdicts import Refusal, Verdict, cuda_verdict, gfx_override, rocm_verdict
from discover.records.recording import Card, Driver, GgmlDevice, Library, Recording, VariantRun
from discover.records.report import Device, Problem, Rejected

_VIRTUAL = re.compile(r" \(dev p(\d{1,4})/v\d{1,4}\)$")
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|swiftshader|Microsoft Basic Render", re.I)
_APPLE_CHIP = re.compile(r"\bApple [AM]\d")
_NOT_GPUS = ("CPU", "BLAS", "AMX", "ZenDNN")


@dataclass
class Candidate:
    """A device as one run saw it, before runs and backends are weighed against each other."""

    device: Device
    vulkan_driver: str | None = None
    rejected: Rejected | None = None
    busy: bool = False
    problems: list[Problem] = field(default_factory=list)


@dataclass(frozen=True)
class RunEvidence:
    recording: Recording
    run: VariantRun
    log: Log

    @property
    def listed_in_full(self) -> bool:
        has_list = self.log.has_list or bool(self.log.listed)
        return has_list and (self.run.listing is None or self.run.listing.succeeded)

    def library(self, backend: str | None) -> Library | None:
        builtin = self.recording.installation.builtin if self.recording.installation else ()
        return next((x for x in (self.run.variant, *builtin) if x and x.backend == backend), None)

    def candidates(self) -> list[Candidate]:
        found = [self._candidate(row) for row in self.rows() if _is_gpu(row)]
        # Virtual devices and a repeated Vulkan index share a card, but each needs its own id.
        keys = [(each.device.backend, each.vulkan_driver, each.device.id) for each in found]
        uses = Counter(keys)
        for each, key in zip(found, keys, strict=True):
            if uses[key] > 1:
                own_id = f"{each.device.id}-v{each.device.index}"
                each.device = each.device.model_copy(update={"id": own_id})
        return found

    def rows(self) -> list[Row]:
        log = self.log
        if self.listed_in_full:
            return list(log.listed.values())
        probed = {each.name: _row_from_probe(each) for each in self.run.findings.devices}
        rows = {name: row for name, row in probed.items() if row} | log.device_info | log.listed
        is_pasted = self.run.listing is None
        return list((rows or (log.details if is_pasted else {})).values())

    def _candidate(self, row: Row) -> Candidate:
        backend, index = backend_and_index(row.name, row.description)
        detail = self._detail(row)
        probed = self._probed(row, backend)
        card = self._card(row, backend, index, detail, probed)
        library = self.library(backend)
        verdict = self._verdict(backend, card, library)
        device = Device(
            id=card.uuid or card.pci_id or row.name,
            name=row.name,
            backend=backend,
            index=index,
            description=row.description,
            total_bytes=row.total_bytes or card.total_bytes,
            free_bytes=row.free_bytes,
            integrated=card.integrated,
            compute_capability=card.compute_capability if backend in ("CUDA", "MUSA") else None,
            gfx_target=card.gfx_target,
            kernels=None if isinstance(verdict, Refusal) else verdict,
            pci_id=card.pci_id,
            uuid=card.uuid,
            **self._software(backend, card, library),
        )
        return Candidate(
            device,
            vulkan_driver=detail.vulkan_driver,
            rejected=self._rejection(device, verdict),
            busy=row.total_bytes == 0 and backend in CUDA_FAMILY,
            problems=self._missing_evidence(device, library),
        )

    def _detail(self, row: Row) -> Row:
        detail = self.log.details.get(row.name)
        # ggml appends to the description of a virtual device, so the ends may differ.
        agrees = detail and row.description.startswith(detail.description)
        return detail if detail and agrees else Row(row.name, row.description)

    def _probed(self, row: Row, backend: str) -> GgmlDevice | None:
        for each in self.run.findings.devices:
            if (each.name, each.description) == (row.name, row.description):
                total = each.memory.total_bytes if each.memory else None
                return each if backend != "Vulkan" or similar(total, row.total_bytes) else None
        return None

    def _card(
        self, row: Row, backend: str, index: int, detail: Row, probed: GgmlDevice | None
    ) -> Card:
        """Everything known about the card behind a row. Earlier sources outrank later ones."""
        findings, machine = self.run.findings, self.recording.machine
        api = {"CUDA": findings.cuda, "ROCm": findings.hip}.get(backend)
        own = _by_ordinal(api, index, row.description)
        from_log = Card(
            pci_id=(probed and probed.pci_id) or detail.pci_id,
            total_bytes=detail.total_bytes,
            integrated=self._integrated(row, backend, detail, probed),
            compute_capability=detail.compute_capability,
            gfx_target=detail.gfx_target,
        )
        inventory = [*(machine.nvml.cards if machine.nvml else ()), *machine.amd_cards]
        known = _by_identity(inventory, own.uuid, own.pci_id or from_log.pci_id)
        facts: dict[str, Any] = {}
        for source in (known, from_log, own):
            facts |= {key: value for key, value in asdict(source).items() if value is not None}
        if any(source.integrated for source in (known, from_log, own)):
            # Vulkan's own word beats sysfs, where a small old card can look like an APU.
            facts["integrated"] = backend != "Vulkan" or from_log.integrated is not False
        if known.uuid:
            facts["uuid"] = known.uuid  # only NVML knows whether it starts with GPU- or MIG-
        if backend == "ROCm" and (override := gfx_override(self.recording.environment)):
            facts["gfx_target"] = override
        return Card(**facts)

    def _integrated(
        self, row: Row, backend: str, detail: Row, probed: GgmlDevice | None
    ) -> bool | None:
        kind = probed.kind if probed else None
        unified = self.log.unified_memory if backend == "Metal" else detail.uma
        if kind == "igpu" or unified or _APPLE_CHIP.search(row.description):
            return True
        return False if backend == "Vulkan" and kind == "gpu" else unified

    @property
    def _probe_ran_through(self) -> bool:
        return self.run.probe is not None and self.run.findings.complete

    @property
    def _archs(self) -> str | None:
        return self.run.findings.features.get("CUDA", {}).get("ARCHS") or self.log.archs

    @property
    def cuda_driver(self) -> Driver:
        answers = (self.run.findings.cuda, self.recording.machine.nvml)
        return next((each for each in answers if each and each.cuda_version), Driver())

    def _verdict(self, backend: str, card: Card, library: Library | None) -> Verdict | None:
        if backend == "CUDA":
            return cuda_verdict(card, library, self.cuda_driver.cuda_version, self._archs)
        return rocm_verdict(card.gfx_target, library) if backend == "ROCm" else None

    def _software(self, backend: str, card: Card, library: Library | None) -> dict[str, Any]:
        """The fields of a device that describe its driver and its variant."""
        fields: dict[str, Any] = {}
        nvml = self.recording.machine.nvml
        if nvml and (backend == "CUDA" or any(card.uuid == each.uuid for each in nvml.cards)):
            fields["driver_version"] = nvml.version
        if backend == "CUDA" and (version := self.cuda_driver.cuda_version):
            fields["cuda_driver_version"] = str(version)
        if library:
            fields["cuda_runtime_version"] = library.cuda_runtime_version
        if installation := self.recording.installation:
            is_builtin = library in installation.builtin
            variant = None if is_builtin else self.run.variant
            fields["lib_dirs"] = installation.lib_dirs(variant)
            if variant and variant.needs_backend_path:
                fields["backend_path"] = variant.path
        return fields

    def _rejection(self, device: Device, verdict: Verdict | None) -> Rejected | None:
        if isinstance(verdict, Refusal):
            message = f"{device.label} {verdict.reason}."
            return Rejected(device=device, code=verdict.code, message=message, fix=verdict.fix)
        asked_for = device.backend == "Vulkan" and VULKAN_MASK in self.recording.environment
        if _SOFTWARE.search(device.description) and not asked_for:
            return Rejected(
                device=device,
                code="software_renderer",
                message=f"{device.label} is the CPU imitating a GPU.",
                fix=f"Install your card's Vulkan driver, or name this one in {VULKAN_MASK}.",
            )
        return None

    def _missing_evidence(self, device: Device, library: Library | None) -> list[Problem]:
        problems = []
        if device.backend in ("CUDA", "ROCm") and not device.pci_id and self._probe_ran_through:
            problems.append(
                Problem(
                    code="probe_failed",
                    message=f"The native probe did not find {device.label}, "
                    "so its identity and live memory are unknown.",
                    fix="Add the folder of the driver's or ROCm's libraries as another --lib-dir.",
                )
            )
        if device.backend == "CUDA" and device.compute_capability is None:
            problems.append(
                Problem(
                    code="compute_capability_unknown",
                    message=f"The compute capability of {device.label} is unknown, "
                    "so nothing shows that this build can run on it.",
                    fix="Scan the machine itself, or replay the output of "
                    "`llama-server --verbose --list-devices`.",
                )
            )
        if device.backend == "CUDA" and not self._archs and not (library and library.cuda_code):
            problems.append(
                Problem(
                    code="cuda_archs_unknown",
                    message="The CUDA architectures of "
                    f"{library.path if library else 'this llama-server'} are unknown, "
                    "so nothing shows that it can run on its CUDA devices.",
                    fix="Add to the log the `system_info:` line that `llama-server --verbose` "
                    "prints, or scan with --lib-dir at the folder of its CUDA library.",
                )
            )
        return problems


def _is_gpu(row: Row) -> bool:
    """A row with no memory is a math library, unless a GPU backend owns it: then it is full."""
    backend = backend_and_index(row.name, row.description)[0]
    could_be_full = backend in GPU_BACKENDS.values() or row.name[-1:].isdigit()
    return backend not in _NOT_GPUS and (row.total_bytes != 0 or could_be_full)


def _row_from_probe(device: GgmlDevice) -> Row | None:
    if device.kind == "other":
        return None
    sizes = asdict(device.memory) if device.memory else {}
    return Row(device.name, device.description, **sizes)


def _by_ordinal(api: Driver | None, index: int, description: str) -> Card:
    if virtual := _VIRTUAL.search(description):
        index, description = int(virtual[1]), description[: virtual.start()]
    if api and index < len(api.cards) and api.cards[index].name == description:
        return api.cards[index]
    return Card()


def _by_identity(cards: Sequence[Card], uuid: str | None, pci_id: str | None) -> Card:
    if uuid and len(same := [c for c in cards if bare_uuid(c.uuid) == bare_uuid(uuid)]) == 1:
        return same[0]
    # An address does not identify a MIG slice, nor a card whose UUID is known to differ.
    same = [c for c in cards if pci_id and c.pci_id == pci_id]
    if len(same) == 1 and not (same[0].uuid or "").startswith("MIG-"):
        return same[0] if same[0].gfx_target or not uuid else Card()
    return Card()
