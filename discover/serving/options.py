"""What a caller asked of a launch, besides its plan."""

from collections.abc import Callable
from typing import NamedTuple


class LaunchOptions(NamedTuple):
    load_timeout: float
    progress: Callable[[int], object]
    echo_log: bool
    model_bytes: int
