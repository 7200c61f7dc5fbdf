"""The `serve` command."""

import json
import sys
import time
from argparse import Namespace

from discover import _deferred
from discover._log import log
from discover.cli.fit_options import fit_options
from discover.cli.output import start_logging
from discover.cli.running import Spinner, run, scan_options
from discover.records.errors import LaunchError
from discover.records.text import printable
from discover.serving.server import Server
from discover.supervisor import Supervisor

_SOONEST, _LATEST = 2, 10  # seconds from one line of progress to the next


def serve(args: Namespace) -> int:
    async def command() -> int:
        with Spinner() as spinner:
            spinner.say("Choosing devices")
            async with Supervisor(**scan_options(args)) as gpus:
                server = await gpus.start(
                    args.model,
                    port=args.port,
                    wait=args.wait,
                    load_timeout=args.load_timeout,
                    echo_log=args.echo_log,
                    progress=_Progress(spinner),
                    **fit_options(args),
                )
                spinner.close()
                print(_as_json(server) if args.json else _in_words(server), flush=True)
                await server.wait()
        if server.failure:
            raise LaunchError(f"{server.failure.message} {server.failure.fix}")
        return 0

    _deferred.NEEDED_AFTERWARDS.append("discover.serving.launch")
    if not args.verbose:
        start_logging("INFO")
    return run(command, endless=True)


class _Progress:
    """A spinner on a terminal. In a log file, a line now and then."""

    def __init__(self, spinner: Spinner) -> None:
        self._spinner = spinner
        self._logged_at: float | None = None
        self._percent = -1

    def __call__(self, percent: int) -> None:
        text = f"Loading the model ({percent}%)" if percent else "Loading the model"
        self._spinner.say(text)
        now = time.monotonic()
        self._logged_at = self._logged_at or now
        pause = _LATEST if percent == self._percent else _SOONEST
        if now - self._logged_at >= pause and not (sys.stderr and sys.stderr.isatty()):
            self._logged_at, self._percent = now, percent
            log("INFO", text)


def _in_words(server: Server) -> str:
    names = ", ".join(device.name for device in server.devices) or "the CPU"
    return printable(f"Serving on {names} at {server.url}")


def _as_json(server: Server) -> str:
    devices = [device.name for device in server.devices]
    return json.dumps({"url": server.url, "pid": server.pid, "devices": devices})
