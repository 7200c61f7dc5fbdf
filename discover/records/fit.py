"""Whether a model fits, and where."""

from discover.records.base import Field, Items, Record, field_serializer
from discover.records.frozen import FrozenList
from discover.records.launch import LaunchSpec


class FitDevice(Record):
    id: str
    name: str
    weight_bytes: int | None
    model_bytes: int | None = None  # the part of the weights that is the main model's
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
    host_weight_bytes: int = 0
    host_context_bytes: int = 0
    host_needed_bytes: int = 0  # with the reserve and any integrated device's share, less paging
    host_free_bytes: int | None = None
    host_mapped_bytes: int = 0  # the part of the host's share that is pages of the model's file
    paged_bytes: int = 0  # the part of that which need not be in memory
    reserve_bytes: int = 0
    offloaded_bytes: int = 0
    gpu_layers: int | None = None
    lower_bound: bool
    tensor_split: Items[int]
    devices: Items[FitDevice]
    launch: LaunchSpec | None = None
    evict: Items[int] = FrozenList()
    # The caller's `env=` may hold secrets, so it reaches the launch but no JSON.
    private_variables: Items[str] = Field(default=FrozenList(), exclude=True, repr=False)

    @field_serializer("launch")
    def _serialize_launch(self, launch: LaunchSpec | None) -> LaunchSpec | None:
        if launch is None:
            return None
        public = {name: v for name, v in launch.env.items() if name not in self.private_variables}
        return launch.replace(env=public)
