"""Runs an async command so that a signal ends it in good order."""

import signal
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

import anyio

from discover._tasks import task_group


def run(command: Callable[[], Awaitable[int]], endless: bool = False) -> int:
    """A signal is how an `endless` command is meant to end, so its status is then 0."""

    async def until_signalled() -> int:
        status = 0
        if sys.platform == "win32":  # Ctrl-C arrives as KeyboardInterrupt
            # A socket that is busy will wake the loop anyway, so Python need not complain of it.
            signal.set_wakeup_fd(signal.set_wakeup_fd(-1), warn_on_full_buffer=False)
            return await command()

        async def listen() -> None:
            nonlocal status
            async for number in signals:
                status = 0 if endless else 128 + number
                tasks.cancel_scope.cancel()

        # Under nohup, SIGHUP is ignored and has to stay so.
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hangup) as signals:
            async with task_group() as tasks:
                tasks.start_soon(listen)
                status = await command()
                tasks.cancel_scope.cancel()
        return status

    try:
        return anyio.run(until_signalled)
    except KeyboardInterrupt:
        return 0 if endless else 128 + signal.SIGINT


def scan_options(args: Namespace) -> dict[str, Any]:
    return {
        "lib_dirs": args.lib_dir,
        "llama_server": args.llama_server,
        "timeout": args.timeout,
        "cache": not args.no_cache,
    }


class Spinner(ExitStack):
    """Shows on a terminal only, from the first `say` to the end of the block."""

    _status: Any = None

    def say(self, text: str) -> None:
        if self._status:
            self._status.update(text)
        elif sys.stderr and sys.stderr.isatty():
            from rich.console import Console

            self._status = self.enter_context(Console(stderr=True).status(text))
