"""The answer to a scan. Unknown is always None, never 0 or a guess."""

from datetime import datetime
from typing import Literal

from discover.records.base import Field, Items, Record, Variables
from discover.records.frozen import FrozenDict, FrozenList
from discover.records.values import ComputeCapability

RejectionCode = Literal[
    "cuda_arch_unsupported",
    "gfx_unsupported",
    "driver_too_old",
    "duplicate",
    "software_renderer",
    "hidden_by_mask",
    "not_allotted",
]
ProblemCode = Literal[
    "server_not_found",
    "server_failed",
    "timeout",
    "config_file",
    "library_missing",
    "backend_missing",
    "backend_failed",
    "driver_missing",
    "driver_too_old",
    "permission_denied",
    "container_without_gpus",
    "nvml_failed",
    "device_busy",
    "device_lost",
    "out_of_memory",
    "gpu_fault",
    "probe_failed",
    "cuda_archs_unknown",
    "compute_capability_unknown",
    "memory_reading_suspect",
    "memory_reading_failed",
    "node_failed",
]


class MemoryReading(Record):
    """A total of zero means "cannot tell"; zero free of a real total means full."""

    total_bytes: int
    free_bytes: int


class Device(Record):
    id: str
    name: str
    backend: str
    index: int | None
    description: str
    total_bytes: int | None = None
    free_bytes: int | None = None
    memory_source: str | None = None  # a source's name, "host" or "llama-server"
    measured_at: datetime | None = None
    overhead_bytes: int | None = None
    integrated: bool | None = None
    carve_out_free_bytes: int | None = None
    compute_capability: ComputeCapability | None = None
    gfx_target: str | None = None
    kernels: Literal["native", "jit", "unverified"] | None = None
    pci_id: str | None = None
    uuid: str | None = None
    driver_version: str | None = None
    cuda_driver_version: str | None = None
    cuda_runtime_version: str | None = None
    lib_dirs: Items[str] = FrozenList()
    backend_path: str | None = None

    @property
    def has_live_memory(self) -> bool:
        """Whether its memory can be read without a process, and shows what others use."""
        return self.memory_source not in (None, "llama-server")

    @property
    def label(self) -> str:
        return f"{self.name} ({self.description})"


class Rejected(Record):
    device: Device
    code: RejectionCode
    message: str
    fix: str


class Problem(Record):
    code: ProblemCode
    message: str
    fix: str
    device_id: str | None = None


class Report(Record):
    schema_version: int = 1
    llama_server: str | None = None
    subcommand: str | None = None
    lib_dirs: Items[str] = FrozenList()
    devices: Items[Device] = FrozenList()
    rejected: Items[Rejected] = FrozenList()
    problems: Items[Problem] = FrozenList()
    host: MemoryReading | None = None
    cached: bool = False
    platform: str | None = None
    environment: Variables = FrozenDict()
    # The caller's `env=` may hold secrets, so it reaches launches but no JSON or repr.
    env_overrides: Variables = Field(default=FrozenDict(), exclude=True, repr=False)

    @property
    def command(self) -> list[str]:
        """The words that start the server: `llama-server`, or `llama serve`."""
        return [word for word in (self.llama_server, self.subcommand) if word]
