"""The commands that load a model: `fit` and `serve`."""

from argparse import Namespace
from typing import Any

from discover.cli.output import print_json, start_logging
from discover.cli.running import Spinner, run, scan_options
from discover.interpret.endings import describe_ending
from discover.records.errors import LaunchError
from discover.records.recording import ChildRun
from discover.records.text import printable
from discover.supervisor import Supervisor


def fit(args: Namespace) -> int:
    async def command() -> int:
        with Spinner() as spinner:
            spinner.say("Asking llama.cpp for a dry run")
            async with Supervisor(**scan_options(args)) as gpus:
                result = await gpus.fit(args.model, **_load_options(args))
        if args.json:
            print_json(result)
        else:
            from discover.cli import tables

            tables.show(tables.fit_view(result))
        return 0 if result.fits else 3

    return run(command)


def serve(args: Namespace) -> int:
    async def command() -> int:
        def progress(percent: int) -> None:
            spinner.say(f"Loading the model ({percent}%)" if percent else "Loading the model")

        with Spinner() as spinner:
            spinner.say("Choosing devices")
            async with (
                Supervisor(**scan_options(args)) as gpus,
                gpus.serve(
                    args.model, port=args.port, progress=progress, **_load_options(args)
                ) as server,
            ):
                spinner.close()
                names = ", ".join(device.name for device in server.devices)
                print(printable(f"Serving on {names} at {server.url}"), flush=True)
                if status := await server.wait():
                    raise LaunchError(
                        f"llama-server {describe_ending(ChildRun('exited', status))}. Its log may "
                        "hold prompts, so we keep none; to keep it, add `-- --log-file FILE`."
                    )
        return 0

    if not args.verbose:
        start_logging("INFO")
    return run(command, endless=True)


def _load_options(args: Namespace) -> dict[str, Any]:
    return {
        "ctx_size": args.ctx_size,
        "parallel": args.parallel,
        "devices": args.device and ",".join(args.device).split(","),
        "args": args.server_args,
        "reserve_bytes": args.reserve,
    }
