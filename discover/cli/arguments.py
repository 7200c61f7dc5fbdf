"""The command line's grammar."""

import argparse
import math
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from discover import __version__
from discover.records.text import printable

_COMMANDS = {
    "scan": "list usable GPUs, and say why others are not (the default)",
    "record": "scan, and save the evidence as a file for a bug report",
    "replay": "report on a recording, or on any llama-server log",
    "env": "print shell code that launches llama-server on the named devices",
    "watch": "follow every card's memory, load, temperature and power",
    "fit": "say whether a model fits, and where",
    "serve": "fit, launch and audit a model, and run it until interrupted",
    "cluster": "scan every node of a running Ray cluster",
}
_SWITCHES = ("--json", "--verbose", "--no-cache", "--help")
_EXIT_STATUS = "exit status: 0 answered, 1 could not answer, 2 bad input, 3 the answer is no"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)}\nTry `{self.prog} --help`.\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    words = list(argv)
    command = None
    for at, word in enumerate(words):  # options may come before the command
        takes_a_value = at > 0 and words[at - 1].startswith("--") and "=" not in words[at - 1]
        if word in _COMMANDS and (not takes_a_value or words[at - 1] in _SWITCHES):
            command = words.pop(at)
            break
    server_args: list[str] = []
    if command in ("fit", "serve") and "--" in words:
        at = words.index("--")
        words, server_args = words[:at], words[at + 1 :]
    parser = _parser(command)
    if not command and words and not words[0].startswith("-"):
        parser.error(f"there is no command {words[0]}; choose from {', '.join(_COMMANDS)}")
    defaults = argparse.Namespace(command=command or "scan", server_args=server_args, json=False)
    args, unknown = parser.parse_known_args(words, defaults)
    if unknown:
        hint = "; llama-server's own go after --" if command in ("fit", "serve") else ""
        parser.error(f"unknown arguments: {' '.join(unknown)}{hint}")
    return args


def _parser(command: str | None) -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<8} {summary}" for name, summary in _COMMANDS.items())
    parser = _Parser(
        prog=f"llama-discover {command}" if command else "llama-discover",
        usage=None if command else "%(prog)s [COMMAND] [options]",
        description=_COMMANDS[command]
        if command
        else f"Which GPUs llama-server can use, and why not the others.\n\ncommands:\n{listing}",
        epilog=_EXIT_STATUS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    match command:
        case None | "scan":
            add("--version", action="version", version=f"llama-discover {__version__}")
            add("--require", type=_count, metavar="N", help="exit 3 unless N devices are usable")
        case "record":
            add("file", type=_file_name, metavar="FILE", help="the JSON file to write")
        case "replay":
            add("file", metavar="FILE", help="a recording or a log; - reads standard input")
        case "env":
            add(
                "names", nargs="+", metavar="NAME", help="a device's name, such as CUDA1, or its id"
            )
        case "watch":
            add(
                "--interval",
                type=_seconds,
                default=2,
                metavar="S",
                help="seconds between ticks (2)",
            )
            add("--count", type=_count, metavar="N", help="stop after N ticks")
            add(
                "--prometheus",
                type=_endpoint,
                metavar="[HOST:]PORT",
                help="serve metrics; HOST is 127.0.0.1 if left out",
            )
        case "fit" | "serve":
            _add_load_options(parser, command)
        case "cluster":
            add("--address", help="the cluster's address (RAY_ADDRESS, else the one on this host)")
    if command not in ("record", "serve"):
        add("--json", action="store_true", help="print JSON")
    add("-v", "--verbose", action="count", default=0, help="log steps; -vv logs child output too")
    if command not in ("replay", "watch"):
        _add_scan_options(parser.add_argument_group("finding llama-server").add_argument)
    return parser


def _add_scan_options(add: Any) -> None:
    add(
        "--lib-dir",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder of backend libraries, or of such folders; may be repeated",
    )
    add("--llama-server", metavar="PATH", help="the executable (else near --lib-dir, or on PATH)")
    add("--timeout", type=_seconds, metavar="S", help="seconds for the scan (30; 90 on Windows)")
    add("--no-cache", action="store_true", help="neither use nor store a cached scan")


def _add_load_options(parser: argparse.ArgumentParser, command: str) -> None:
    parser.usage = "%(prog)s MODEL [options] [-- SERVER ARGUMENTS]"
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file")
    add("--ctx-size", type=_count, metavar="N", help="context over all slots (4096 a slot)")
    add("--parallel", type=_count, metavar="N", help="number of slots (1)")
    add(
        "--device",
        action="append",
        metavar="NAME,...",
        help="use these devices (else the fewest that suffice)",
    )
    add(
        "--reserve",
        type=_size,
        default="512MiB",
        metavar="SIZE",
        help="memory to leave free on each device (512MiB)",
    )
    if command == "serve":
        add("--port", type=_port, default=8080, metavar="N", help="0 picks a free one (8080)")


def _bad(text: str, expected: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")


def _file_name(text: str) -> str:
    if text in ("", "-"):
        raise _bad(text, "a file's name")
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise _bad(text, "a positive whole number")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise _bad(text, "a positive number of seconds")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(iB|B)?|B)|0", text, re.I)
    if not match:
        raise _bad(text, "a size with a unit, such as 512MiB or 1.5GiB")
    base = 1000 if (match[3] or "").upper() == "B" else 1024
    return round(float(match[1] or 0) * int(base ** " KMGT".index((match[2] or " ").upper())))


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise _bad(text, "a port between 0 and 65535")
    return int(text)


def _endpoint(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not _port(port):
        raise _bad(text, "a port that a scraper can know")
    return host.strip("[]") or "127.0.0.1", int(port)
