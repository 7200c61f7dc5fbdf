"""What a caller holds of a running llama-server."""

from __future__ import annotations

from typing import TYPE_CHECKING

from discover.records.audit import Audit
from discover.records.report import Device, Problem

if TYPE_CHECKING:
    from discover.serving.launch import Launch


class Server:
    """A llama-server that has loaded its model and passed the audit."""

    def __init__(self, launch: Launch, devices: list[Device], audits: list[Audit]) -> None:
        self.url = launch.address.url
        self.pid = launch.pid
        self.fit = launch.fit
        self.devices = devices
        self.audits = audits
        self._launch = launch

    def __repr__(self) -> str:
        return f"<Server pid={self.pid} url={self.url!r} returncode={self.returncode}>"

    @property
    def returncode(self) -> int | None:
        """None while it runs; then its exit status, negative for a signal."""
        return self._launch.returncode

    @property
    def failure(self) -> Problem | None:
        """Why it ended, if it did so by itself and with an error."""
        return self._launch.failure

    async def stop(self) -> None:
        """Return once it has gone. It still stops if the caller is cancelled meanwhile."""
        await self._launch.stop()

    async def wait(self) -> int | None:
        """Its exit status (negative for a signal), or None if we stopped it."""
        await self._launch.ended.wait()
        return self._launch.ending.status
