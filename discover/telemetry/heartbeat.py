"""Samples every card at a steady beat. A card that stops answering keeps its place."""

from datetime import UTC, datetime

import anyio

from discover._log import log
from discover.backends import BACKENDS
from discover.records.recording import Machine
from discover.records.sample import Sample
from discover.records.text import MIB
from discover.records.values import check_seconds
from discover.sources.base import CardError, Gauges
from discover.sources.sensors import CardGauges, Sensors

_SLOW_START = 15  # seconds; without persistence mode, NVML has first to wake each card
_VENDORS = {backend.vendor.source: backend.vendor for backend in BACKENDS if backend.vendor}


class Heartbeat:
    """An endless async iterator of each tick's samples. The first tick is immediate."""

    def __init__(self, sensors: Sensors, interval: float) -> None:
        check_seconds("interval", interval)
        self._sensors = sensors
        self._interval = interval
        self._due: float | None = None
        self._failing: set[str] = set()

    def __aiter__(self) -> "Heartbeat":
        return self

    async def __anext__(self) -> list[Sample]:
        now = anyio.current_time()
        if self._due is None:
            _warn_of_missing_sources(await self._sensors.started(_SLOW_START))
            self._due = anyio.current_time()
        else:
            # Ticks keep to the first one's grid, so they never drift; missed ones are skipped.
            missed = max(now - self._due, 0) // self._interval
            due = self._due + self._interval * (missed + 1)
            await anyio.sleep(due - now)
            self._due = due
        measured_at = datetime.now(UTC)
        cards = await self._sensors.gauges()
        samples = [_sample(position, card, measured_at) for position, card in enumerate(cards)]
        for sample in samples:
            self._note_change(sample)
            log("INFO", "gpu heartbeat", **sample.model_dump(mode="json"))
        return samples

    def _note_change(self, sample: Sample) -> None:
        """One warning for each time that a card fails, however long it lasts."""
        if sample.error and sample.device_id not in self._failing:
            self._failing.add(sample.device_id)
            log("WARNING", f"{sample.device_id} gives no figures: {sample.error}")
        elif not sample.error and sample.device_id in self._failing:
            self._failing.remove(sample.device_id)
            log("INFO", f"{sample.device_id} gives figures again")


def _warn_of_missing_sources(machine: Machine) -> None:
    """Only for a vendor whose cards are here: the bus shows one, or cannot tell."""
    for name, vendor in _VENDORS.items():
        driver = machine.drivers.get(name)
        if not vendor.needs_library or (driver and driver.cards):
            continue
        ours = (each for each in machine.pci_cards or () if each.driver in vendor.kernel_drivers)
        if any(ours) or (machine.pci_cards is None and driver and driver.error):
            why = (driver.error or "it shows no cards") if driver else "it is not installed"
            source = name.upper()
            log("WARNING", f"no {vendor.name} figures: {source} is unavailable ({why})")


def _sample(position: int, found: CardGauges, measured_at: datetime) -> Sample:
    source, card, answer = found
    gauges = Gauges() if isinstance(answer, CardError) else answer
    used, total, celsius = gauges.used_bytes, gauges.total_bytes, gauges.celsius
    percent = None
    if used is not None and total is not None:
        percent = round(100 * used / total, 1) if total else 0.0
    maker = _VENDORS[source].name if source in _VENDORS else source
    return Sample(
        device_id=card.id or f"{source}-{position}",
        gpu_device=position,
        description=card.name or f"{maker} {card.gfx_target or 'GPU'}",
        pci_id=card.pci_id,
        vram_used_mb=None if used is None else used // MIB,
        vram_total_mb=None if total is None else total // MIB,
        vram_utilization_pct=percent,
        gpu_utilization_pct=gauges.utilization_pct,
        gpu_temp_c=None if celsius is None else float(celsius),
        gpu_temp_f=None if celsius is None else round(celsius * 9 / 5 + 32, 1),
        power_watts=gauges.watts,
        measured_at=measured_at,
        error=str(answer) if isinstance(answer, CardError) else None,
    )
