"""Keeps a scan's recording for as long as nothing that it depends on has changed."""

import os
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from discover import __version__
from discover._log import log
from discover.gather.locate import names_in
from discover.gather.options import ScanOptions
from discover.interpret.variables import loader_folders
from discover.recordings.files import digest, read_own, write_atomically
from discover.records.recording import FORMAT_VERSION, Installation, Machine, Recording
from discover.sources.system import boot_id

_GPU_VARIABLE = re.compile(
    r"(CUDA|NVIDIA|HIP|HSA|ROC\w*|GPU|GGML|VK|MESA|DRI|MUSA|ONEAPI|SYCL|ZE|LD|DYLD|XDG_DATA)_|__NV"
)
_GPU_FILE = re.compile(r"ggml|llama|cuda|cublas|nvidia|hip|roc|hsa|vulkan|icd|Tensile", re.I)
_LIBRARY_FILE = re.compile(r"\.(so(\.[\d.]+)?|dll|dylib|dat|json)$")
_SYSTEM_FILES = ("/etc/ld.so.cache", "/etc/llama.cpp/config.ini")
_VULKAN_DRIVERS = ("/etc/vulkan/icd.d", "/usr/share/vulkan/icd.d", "~/.config/vulkan/icd.d")


class CacheEntry:
    """One file for each way of asking. Its first line is a digest of the state of the machine."""

    def __init__(
        self,
        folder: Path,
        found: Installation,
        options: ScanOptions,
        environment: Mapping[str, str],
        root: Path,
    ) -> None:
        variables = {name: v for name, v in environment.items() if _GPU_VARIABLE.match(name)}
        question = digest(found, sorted((variables | options.overrides).items()))
        self._path = folder / f"{question}.scan"
        folders = [*_folders(found), *loader_folders(options.platform, environment)]
        # Taken before the scan, so that a change during it makes the entry miss.
        self._software = digest(
            __version__, FORMAT_VERSION, boot_id(root), list(_stamps(found.server, folders))
        )
        self._stored = read_own(self._path)

    @property
    def exists(self) -> bool:
        return self._stored.startswith(self._software.encode())

    def load(self, machine: Machine) -> Recording | None:
        heading, _, body = self._stored.partition(b"\n")
        # Pickle needs no schema, which is slow to build. It is safe here: the file is our own.
        return pickle.loads(body) if heading == self._heading(machine, body) else None

    def store(self, recording: Recording) -> None:
        body = pickle.dumps(recording)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            content = self._heading(recording.machine, body) + b"\n" + body
            write_atomically(self._path, content)
        except OSError as error:
            log("DEBUG", f"not caching the scan: {error}")

    def _heading(self, machine: Machine, body: bytes) -> bytes:
        """The body is in the digest, so that damage is a miss."""
        return f"{self._software} {digest(machine, body)}".encode()


def _folders(found: Installation) -> Iterator[str]:
    yield from (found.folder, os.path.join(found.folder, "..", "lib"), *found.extra_dirs)
    yield from map(os.path.expanduser, _VULKAN_DRIVERS)
    for library in found.variants:
        yield library.folder
        yield os.path.join(library.folder, "rocblas", "library")


def _stamps(server: str, folders: list[str]) -> Iterator[object]:
    paths = [server, *_SYSTEM_FILES]
    for folder in dict.fromkeys(folders):
        names = [name for name in names_in(folder) if _LIBRARY_FILE.search(name)]
        yield names  # any library may be the one that a backend was missing
        paths += [os.path.join(folder, name) for name in names if _GPU_FILE.search(name)]
    for path in paths:
        try:
            stat = os.stat(path)
            yield path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_mode
        except OSError:
            yield path
