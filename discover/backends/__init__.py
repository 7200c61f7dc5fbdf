"""Everything that is true of only one llama.cpp backend, behind one interface. Pure.

Other code asks a `Backend` what to do, and never which backend it is. To add one, write its module
and put it in `BACKENDS`.
"""

import re
from functools import lru_cache

from discover.backends.base import Backend
from discover.backends.cuda import Cuda
from discover.backends.generic import OTHERS
from discover.backends.metal import Metal
from discover.backends.rocm import Rocm
from discover.backends.sycl import Sycl
from discover.backends.vulkan import Vulkan

# Where two can use one card, or their variants tie, the earlier is preferred.
BACKENDS: list[Backend] = [Cuda(), Rocm(), Sycl(), Metal(), Vulkan(), *OTHERS]

_BY_WORD = {word: each for each in BACKENDS for word in (each.name.lower(), *each.aliases)}
_DEVICE_NAME = re.compile(r"([A-Za-z]+)(\d{0,6})(?:\[[^\]]*\])?")  # CUDA1, Metal, RPC[host:port]
_LIBRARY_NAME = re.compile(r"(?:lib)?ggml-([a-z]+)(?:-\w+)?(?:\.\d+)*\.(?:so(?:\.\d+)*|dll|dylib)")


def named(name: str) -> Backend:
    """A backend that we have never heard of is still listed, with the default behaviour."""
    return _BY_WORD.get(name.lower()) or Backend(name)


@lru_cache(maxsize=4096)
def of_device(name: str, description: str = "") -> tuple[Backend, int]:
    """A device's backend and index. Descriptions mislead, so they are the last resort."""
    if match := _DEVICE_NAME.fullmatch(name):
        return named(match[1]), int(match[2] or 0)
    words = re.findall(r"[a-z]+", description.lower())
    return next((_BY_WORD[word] for word in words if word in _BY_WORD), Backend(name)), 0


def of_library(file_name: str) -> Backend | None:
    """The GPU backend that a file such as `libggml-cuda.so` holds."""
    match = _LIBRARY_NAME.fullmatch(file_name)
    backend = _BY_WORD.get(match[1]) if match else None
    return backend if backend and backend.has_variants else None


def is_host_buffer(name: str) -> bool:
    """Buffers such as CPU_Mapped and CUDA_Host are in the host's memory."""
    return name.startswith("CPU") or name.endswith("_Host")


def hiding_all() -> dict[str, str]:
    """Variables that keep a process from putting a context on any card."""
    return dict(backend.hide_all for backend in BACKENDS if backend.hide_all)
