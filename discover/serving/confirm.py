"""Holds a finished load against its plan: where the weights went, and what memory is left."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from discover._log import log
from discover.interpret.launch import select_devices
from discover.interpret.pools import HOST, charges, is_stale
from discover.planning import arguments as flags
from discover.planning.arguments import ServerArgs
from discover.records.audit import Audit
from discover.records.errors import LaunchError
from discover.records.fit import Fit, FitDevice
from discover.records.report import Device, MemoryReading, Report
from discover.records.text import MIB
from discover.serving.audit import audit_memory
from discover.serving.load_log import LoadLog

# A plan may be high by this much.
_ROUNDING, _MARGIN = 17 * MIB, 0.02


class Share(NamedTuple):
    """One device's part in a launch."""

    device: Device
    planned: FitDevice
    child_name: str

    def buffers(self, load: LoadLog) -> tuple[int, int]:
        """The weights and the other buffers, by the log or else by the plan."""
        weights, others = load.allocated(self.child_name)
        if not load.has_buffers or (self.planned.context_bytes is None and not weights):
            weights = self.planned.weight_bytes or 0
            others = self.planned.buffer_bytes - weights
        return weights, others


def shares_of(fit: Fit, report: Report) -> list[Share]:
    assert fit.launch
    devices = [select_devices(report, planned.id)[0] for planned in fit.devices]
    return list(map(Share, devices, fit.devices, fit.launch.names))


def confirm_placement(fit: Fit, shares: Sequence[Share], load: LoadLog) -> None:
    """Whatever flags placed the model, the plan was made with them too."""
    if not load.has_buffers:
        log("WARNING", "llama-server logged no buffers, so their placement is unconfirmed")
        return
    planned = sum(share.planned.model_bytes or 0 for share in shares)
    landed = sum(load.main_model_bytes(share.child_name) for share in shares)
    lacks_layers = load.gpu_layers is not None and load.gpu_layers < (fit.gpu_layers or 0)
    if any(share.planned.context_bytes is None for share in shares):
        # The plan is of file sizes, and one buffer may be spread over the cards under its own name.
        lacks_weights = bool(fit.gpu_layers) and not load.has_gpu_weights
    else:
        lacks_weights = landed < planned * (1 - _MARGIN) - _ROUNDING * len(shares)
        lacks_weights |= planned > len(shares) * MIB and not landed
    if lacks_layers or lacks_weights:
        missing = "its planned part of the model" if fit.offloaded_bytes else "the whole model"
    else:
        missing = _fallen_companion(fit, load)
    if shares and missing:
        names = ", ".join(share.device.name for share in shares)
        raise LaunchError(
            f"llama-server did not put {missing} on {names}, and would run slowly on the CPU. "
            "Run again with -vv to see why."
        )


def _fallen_companion(fit: Fit, load: LoadLog) -> str:
    """The one that the command gave a card, and that is wholly on the CPU. Empty if none is."""
    assert fit.launch
    args = ServerArgs.parse(fit.launch.argv, fit.launch.env)
    if load.projector_is_on_cpu and args.has(flags.PROJECTOR_DEVICE):
        return "the projector"
    is_kept_off = (
        args.value(flags.DRAFT_DEVICE) == "none"
        or args.value(flags.DRAFT_GPU_LAYERS) == "0"
        or args.has(flags.DRAFT_OVERRIDE_TENSOR)
    )
    return "the draft model" if load.draft_is_on_cpu and not is_kept_off else ""


def audit(fit: Fit, share: Share, load: LoadLog, after: Report) -> Audit:
    (device,) = select_devices(after, share.device.id)
    weights, others = share.buffers(load)
    reading = None
    if device.has_live_memory and not is_stale(after, device):
        reading = MemoryReading(
            total_bytes=device.total_bytes or 0, free_bytes=device.free_bytes or 0
        )
    return audit_memory(
        weight_bytes=weights,
        free_before=share.planned.free_bytes,
        reading=reading,
        reserve={"headroom": share.planned.reserve_bytes},
        parallel=fit.parallel,
        ctx_size=fit.ctx_size,
        buffer_bytes=others + share.planned.overhead_bytes,
        device=device.name,
    )


def held_after(fit: Fit, shares: Sequence[Share], load: LoadLog) -> dict[str, int]:
    """By pool: what the loaded server has allocated."""
    planned = max((fit.host_bytes or 0) - (fit.host_mapped_bytes or 0), 0)
    held = Counter({HOST: load.unmapped_host_bytes if load.has_buffers else planned})
    for share in shares:
        held.update(charges(share.device, sum(share.buffers(load)) + share.planned.overhead_bytes))
    return dict(held)
