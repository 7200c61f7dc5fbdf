"""The raw evidence of one scan. This is the file format: see docs/architecture.md to change it.

These are dataclasses because a scan builds them before pydantic is imported, if it ever is.
Pydantic validates them whenever they come from a file.
"""

import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from discover.records.text import path_parts
from discover.records.values import Size, Version

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Card:
    """One card, MIG slice or partition, as one driver interface describes it."""

    name: str | None = None
    uuid: str | None = None
    pci_id: str | None = None
    total_bytes: Size | None = None
    integrated: bool | None = None
    compute_capability: Version | None = None
    gfx_target: str | None = None
    kfd_node: int | None = None  # the number in HSA_OVERRIDE_GFX_VERSION_<n>
    error: str | None = None  # why a card that the driver counts does not answer

    @property
    def id(self) -> str | None:
        return self.uuid or self.pci_id


@dataclass(frozen=True)
class Driver:
    """The answer of one driver interface, such as NVML or HIP. Cards are in its own order."""

    cards: tuple[Card, ...] = ()
    version: str | None = None
    cuda_version: Version | None = None
    error: str | None = None


@dataclass(frozen=True)
class PciCard:
    pci_id: str
    vendor: int
    driver: str | None = None


@dataclass(frozen=True)
class Machine:
    """What the machine has, whether or not llama-server can use it."""

    drivers: dict[str, Driver] = field(default_factory=dict)  # by source, if it is installed
    pci_cards: tuple[PciCard, ...] | None = None  # None: the bus cannot tell
    device_files: dict[str, bool] = field(default_factory=dict)  # whether each can be opened
    in_container: bool = False
    in_job: bool = False  # of a batch scheduler, which may withhold cards as a container does
    jetpack: int | None = None

    @property
    def is_confined(self) -> bool:
        return self.in_container or self.in_job

    @property
    def cards(self) -> list[Card]:
        return [card for driver in self.drivers.values() for card in driver.cards]


@dataclass(frozen=True)
class Memory:
    total_bytes: Size
    free_bytes: Size


@dataclass(frozen=True)
class PoolReading:
    """One pool of a card's memory, as one source read it."""

    source: str
    card: str  # its UUID or its PCI address, whichever the source knows it by
    memory: Memory
    shared: bool = False  # host memory that the card may borrow, rather than its own


@dataclass(frozen=True)
class Readings:
    """Memory at one moment."""

    measured_at: datetime | None = None
    host: Memory | None = None
    pools: tuple[PoolReading, ...] = ()
    lost: dict[str, str] = field(default_factory=dict)  # the driver's reason, by card id


@dataclass(frozen=True)
class Disturbance:
    """A card on which another program took or freed memory while the server listed it."""

    card: str
    own_bytes: Size | None = None  # what the driver charged to our own child meanwhile


@dataclass(frozen=True)
class CudaCode:
    """One kind of GPU code in a CUDA library."""

    kind: Literal["sass", "ptx"]
    architecture: Version
    suffix: Literal["", "a", "f"] = ""
    ptx_isa: Version | None = None
    zstd: bool = False


@dataclass(frozen=True)
class Library:
    """A GPU backend library."""

    backend: str
    path: str
    folder: str
    needs_backend_path: bool = False  # a plug-in that the server would not load by itself
    requested: bool = False  # the user named this very folder
    cuda_runtime_version: str | None = None  # "12.9", or "12" if only the major is known
    cuda_code: tuple[CudaCode, ...] = ()
    rocblas_targets: tuple[str, ...] = ()

    @property
    def folder_name(self) -> str:
        return path_parts(self.folder)[-1]

    @property
    def runtime(self) -> Version | None:
        match = re.match(r"(\d{1,4})(?:\.(\d{1,4}))?", self.cuda_runtime_version or "")
        return Version(int(match[1]), int(match[2] or 0)) if match else None

    @property
    def backend_path(self) -> str | None:
        """What GGML_BACKEND_PATH has to say, if anything."""
        return self.path if self.needs_backend_path else None


@dataclass(frozen=True)
class Installation:
    server: str
    folder: str
    builtin: tuple[Library, ...] = ()  # the server loads these in every run
    variants: tuple[Library, ...] = ()  # a run adds at most one of these
    extra_dirs: tuple[str, ...] = ()
    subcommand: str | None = None  # "serve", when `server` is the unified `llama` command

    @property
    def command(self) -> list[str]:
        return [self.server, self.subcommand] if self.subcommand else [self.server]

    def lib_dirs(self, variant: Library | None) -> list[str]:
        folders = [library.folder for library in ([variant] if variant else self.builtin)]
        return list(dict.fromkeys([self.folder, *folders, *self.extra_dirs]))


Ending = Literal["exited", "stopped", "timeout", "flooded", "not_started"]


@dataclass(frozen=True)
class ChildRun:
    ending: Ending  # "stopped": we had what we came for
    status: int | None = None  # when it exited; a negative one is a signal
    stdout: tuple[str, ...] = ()
    stderr: tuple[str, ...] = ()

    @property
    def succeeded(self) -> bool:
        return self.ending == "stopped" or self.status == 0


@dataclass(frozen=True)
class GgmlDevice:
    name: str
    description: str
    kind: Literal["gpu", "igpu", "other"]
    pci_id: str | None = None
    memory: Memory | None = None


@dataclass(frozen=True)
class Findings:
    """What the native probe learned, even if it then crashed."""

    drivers: dict[str, Driver] = field(default_factory=dict)  # by backend, through its masks
    features: dict[str, dict[str, str]] = field(default_factory=dict)  # for each loaded backend
    devices: tuple[GgmlDevice, ...] = ()
    load_errors: dict[str, str] = field(default_factory=dict)  # by library path
    complete: bool = False

    @property
    def gpus(self) -> list[GgmlDevice]:
        return [device for device in self.devices if device.kind != "other"]


@dataclass(frozen=True)
class Batch:
    """A further `--list-devices`, for devices past the most that one process can hold."""

    backend: str
    first_index: int
    listing: ChildRun


@dataclass(frozen=True)
class VariantRun:
    """The three steps of a scan, run with one variant."""

    variant: Library | None = None
    start: ChildRun | None = None
    listing: ChildRun | None = None
    probe: ChildRun | None = None
    findings: Findings = field(default_factory=Findings)
    added_environment: dict[str, str] = field(default_factory=dict)
    batches: tuple[Batch, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Recording:
    format_version: int = FORMAT_VERSION
    origin: str = "a live scan"
    platform: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    installation: Installation | None = None
    machine: Machine = field(default_factory=Machine)
    readings: Readings = field(default_factory=Readings)  # taken after the children had gone
    disturbances: tuple[Disturbance, ...] = ()
    runs: tuple[VariantRun, ...]
