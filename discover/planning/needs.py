"""What a plan takes from each pool of memory."""

from collections.abc import Iterable

from discover.interpret.pools import HOST, charges
from discover.records.fit import Fit
from discover.records.report import Device, Report


def by_pool(on_devices: Iterable[tuple[Device, int]], on_host: int, reserve: int) -> dict[str, int]:
    """Each pool keeps the reserve once, however many devices draw on it."""
    needs = {HOST: reserve + on_host}
    for device, size in on_devices:
        for pool, charge in charges(device, size).items():
            needs[pool] = needs.get(pool, reserve) + charge
    return needs


def bytes_by_pool(fit: Fit, report: Report) -> dict[str, int]:
    """All that a launch has to claim."""
    needs = {row.id: row.needed_bytes for row in fit.devices}
    return needs | ({HOST: fit.host_needed_bytes} if report.host else {})


def mapped_bytes(fit: Fit) -> int:
    """The part of the host's claim that the kernel will go on reporting as free."""
    return fit.host_mapped_bytes - fit.paged_bytes
