"""Records about loading a model: how to launch, whether it fits, and what was left."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from discover.records.report import Record


class LaunchSpec(Record):
    argv: list[str]
    env: dict[str, str] = Field(repr=False)
    unset: list[str]
    names: list[str]  # the chosen devices, as the child will call them

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The child's whole environment, given `os.environ` for example."""
        return {key: value for key, value in inherited.items() if key not in self.unset} | self.env


class FitDevice(Record):
    id: str
    name: str
    weight_bytes: int | None
    context_bytes: int | None
    compute_bytes: int | None
    overhead_bytes: int
    reserve_bytes: int
    free_bytes: int

    @property
    def buffer_bytes(self) -> int:
        return (self.weight_bytes or 0) + (self.context_bytes or 0) + (self.compute_bytes or 0)

    @property
    def needed_bytes(self) -> int:
        return self.buffer_bytes + self.overhead_bytes + self.reserve_bytes


class Fit(Record):
    fits: bool
    message: str
    ctx_size: int
    parallel: int
    max_ctx_size: int | None = None
    shortfall_bytes: int | None
    host_bytes: int | None
    lower_bound: bool
    tensor_split: list[int]
    devices: list[FitDevice]


class Audit(Record):
    device: str | None
    weight_bytes: int
    estimated_free_bytes: int
    actual_free_bytes: int | None
    available_bytes: int
    reserve_bytes: int
    relied_on: Literal["reading", "estimate"]
