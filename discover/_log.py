"""Logging through loguru, which a quiet command never has to import."""

import os
import sys

from discover.records.text import printable


def silence_library() -> None:
    """Start disabled. This must happen at import, or it would undo the user's `logger.enable`."""
    launched_as = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    is_command = launched_as[-2:] == ["-m", "discover"] or any(
        os.path.basename(word) == "llama-discover" for word in launched_as[-1:]
    )
    if not is_command:
        from loguru import logger

        logger.disable("discover")


def log(level: str, message: str, **fields: object) -> None:
    """`fields` go to the record's `extra`."""
    if "loguru" in sys.modules:  # otherwise nobody can be listening
        from loguru import logger

        logger.opt(depth=1).bind(**fields).log(level, printable(message))
