"""Runs a scan's three steps side by side, with one variant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import anyio

from discover import backends
from discover._tasks import in_thread, task_group
from discover.backends.base import Build
from discover.gather.findings import probe_argv, probe_request, read_findings
from discover.gather.head_start import HeadStart
from discover.gather.listing import Listing
from discover.interpret.variables import variant_environment
from discover.process.capture import capture
from discover.process.child import Command
from discover.records.recording import Batch, ChildRun, Installation, Library, VariantRun

_START_FLAGS = ("--verbose", "--offline", "--no-webui", "--host", "127.0.0.1", "--port", "0")
_LEAST_WAIT_FOR_DETAIL = 3.0


@dataclass
class Attempt:
    """A run in progress."""

    variant: Library | None
    limits: list[anyio.CancelScope] = field(default_factory=list)

    def cut_off(self, deadline: float) -> None:
        for limit in self.limits:
            limit.deadline = min(limit.deadline, deadline)


@dataclass(frozen=True)
class Steps:
    installation: Installation
    environment: Mapping[str, str]
    platform: str
    deadline: float
    head_start: HeadStart = field(default_factory=HeadStart)
    listers: set[int] = field(default_factory=set)  # the process ids of every --list-devices

    async def run(self, attempt: Attempt) -> VariantRun:
        run = await self._run_steps(attempt, {})
        said = "\n".join(line for step in (run.start, run.listing) if step for line in step.stderr)
        for backend in backends.BACKENDS:
            added = backend.workaround(said)
            if added and not added.keys() <= self.environment.keys():
                return replace(await self._run_steps(attempt, added), added_environment=added)
        for name, answer in run.findings.drivers.items():
            most = backends.named(name).max_devices
            if most and len(answer.cards) > most and not (run.listing and run.listing.succeeded):
                return await self._run_in_batches(attempt, run, name, most)
        return run

    async def _run_in_batches(
        self, attempt: Attempt, aborted: VariantRun, name: str, size: int
    ) -> VariantRun:
        """ggml aborts on too many cards, so each process is shown only as many as it can hold."""
        cards = aborted.findings.drivers[name].cards
        build = Build(environment=self.environment, platform=self.platform)
        listings: dict[int, ChildRun] = {}

        def mask_from(first: int) -> dict[str, str]:
            indexes = range(first, min(first + size, len(cards)))
            return backends.named(name).mask(indexes, [cards[i].uuid for i in indexes], build)

        async def list_from(first: int) -> None:
            env = self._environment(attempt.variant) | mask_from(first)
            names = [f"{name}{index}" for index in range(len(cards[first : first + size]))]
            listing = Listing(anyio.CancelScope(deadline=self.deadline), names)
            label, server = f" from {name}{first}", self.installation.command
            listings[first] = await listing.run(label, server, env, self.listers.add)

        async with task_group() as tasks:
            for first in range(size, len(cards), size):
                tasks.start_soon(list_from, first)
            run = await self._run_steps(attempt, mask_from(0))
        return replace(
            run,
            findings=replace(run.findings, drivers=aborted.findings.drivers),
            batches=tuple(Batch(name, first, listings[first]) for first in sorted(listings)),
        )

    def _environment(self, variant: Library | None) -> dict[str, str]:
        backend_path = variant.backend_path if variant else None
        lib_dirs = self.installation.lib_dirs(variant)
        return variant_environment(self.environment, self.platform, lib_dirs, backend_path)

    async def _run_steps(self, attempt: Attempt, added: dict[str, str]) -> VariantRun:
        variant, server = attempt.variant, self.installation.command
        env = self._environment(variant) | added
        attempt.limits = [anyio.CancelScope(deadline=self.deadline) for _ in range(3)]
        list_limit, probe_limit, start_limit = attempt.limits
        label = f" ({variant.folder_name})" if variant else ""
        listing, unreached = Listing(list_limit), ChildRun("timeout")
        run = VariantRun(variant, start=unreached, probe=unreached)

        def list_began(pid: int) -> None:
            self.listers.add(pid)
            self.head_start.list_began()

        async def list_devices() -> None:
            nonlocal run
            began = anyio.current_time()
            output = await listing.run(label, server, env, list_began)
            run = replace(run, listing=output)
            self.head_start.list_ended()
            # The other steps do less than this one, so if they take much longer they are stuck.
            now = anyio.current_time()
            attempt.cut_off(now + max(_LEAST_WAIT_FOR_DETAIL, 2 * (now - began)))

        async def start_server() -> None:
            nonlocal run
            command = Command([*server, *_START_FLAGS], env)
            start = await capture(f"server start{label}", command, start_limit, "system_info:")
            run = replace(run, start=start)

        async def probe(argv: Sequence[str]) -> None:
            nonlocal run
            output = await capture(f"native probe{label}", Command(argv, env), probe_limit)
            output, findings = read_findings(output)
            run = replace(run, probe=output, findings=findings)
            listing.expect([each.name for each in findings.gpus])

        async with task_group() as tasks:
            tasks.start_soon(list_devices)
            with anyio.CancelScope(deadline=self.deadline):  # a loader folder may never answer
                ask = await in_thread(probe_request, self.installation, variant, env, self.platform)
                await self.head_start.give_way()
                tasks.start_soon(probe, probe_argv(ask))
                tasks.start_soon(start_server)
        return run
