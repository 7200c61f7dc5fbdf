"""Runs one command, and turns its errors into a message and an exit status."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from discover import _deferred
from discover.cli.arguments import parse
from discover.cli.output import complain, print_json, start_logging
from discover.records.errors import DiscoveryError, InputError, InsufficientMemoryError

# Each command's module is imported only when it runs.
_SCANNING = ("scan", "record", "env")  # these share one; the others have their own
_BROKEN_PIPE = 141


def main() -> NoReturn:
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    # Finding pydantic's plug-ins reads every installed package, and none concerns a command.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    if hasattr(signal, "SIGCHLD"):  # if our parent ignored it, no child would have an exit status
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        status = _run(sys.argv[1:])
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except OSError as error:
        status = _BROKEN_PIPE if isinstance(error, BrokenPipeError) else 1
        if status == 1:
            complain(
                f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)
            )
    # Everything is written and every child is gone. Unloading modules would only take time.
    os._exit(status)


def _run(argv: Sequence[str]) -> int:
    args = parse(argv)
    if args.verbose:
        start_logging("DEBUG" if args.verbose == 1 else "TRACE")
    # Only `cluster` reads records that another machine wrote.
    _deferred.records_are_validated = args.command == "cluster"
    name = "scans" if args.command in _SCANNING else args.command
    try:
        module = import_module(f"discover.cli.{name}")
        return int(getattr(module, args.command)(args))
    except DiscoveryError as error:
        if args.json and error.report:
            print_json(error.report)
        complain(str(error))
        if isinstance(error, InsufficientMemoryError):
            return 3
        return 2 if isinstance(error, InputError) else 1
