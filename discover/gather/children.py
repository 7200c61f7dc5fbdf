"""All of a scan that starts a process. A cached scan never imports it."""

from collections.abc import Mapping

from discover._tasks import task_group
from discover.gather.neighbours import Neighbours
from discover.gather.steps import Steps
from discover.gather.variants import run_variants
from discover.interpret.devices.choose import Chooser
from discover.interpret.variables import worth_recording
from discover.records.recording import Installation, Machine, VariantRun
from discover.sources.sensors import Sensors


async def run_children(
    installation: Installation,
    machine: Machine,
    sensors: Sensors,
    environment: Mapping[str, str],
    platform: str,
    deadline: float,
) -> tuple[tuple[VariantRun, ...], Neighbours]:
    """The runs, and what other programs did to the cards meanwhile."""
    steps = Steps(installation, environment, platform, deadline)
    chooser = Chooser(machine, worth_recording(platform, environment), platform)
    neighbours = Neighbours(sensors, steps.listers)
    if not any(driver.error for driver in machine.drivers.values()):
        await neighbours.look()
    async with task_group() as tasks:
        tasks.start_soon(steps.head_start.import_meanwhile)
        tasks.start_soon(neighbours.keep_looking)
        runs = await run_variants(steps, chooser)
        tasks.cancel_scope.cancel()
    return runs, neighbours
