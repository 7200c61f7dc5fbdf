"""Writing a file whole or not at all, and the private files that caches are made of."""

import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs


def write_atomically(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # renaming would replace /dev/stdout or a pipe
        path.write_bytes(content)
        return
    path = path.resolve()
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".llama-discover-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def cache_folder() -> Path | None:
    """None for a user with no home, as a container's often is."""
    try:
        folder = platformdirs.user_cache_path("llama-discover")
    except RuntimeError:
        return None
    return folder if folder.is_absolute() else None  # older platformdirs leaves the ~ in


def read_own(path: Path) -> bytes:
    """Empty unless the file is this user's, since a cache decides what we run."""
    try:
        with path.open("rb") as file:
            is_ours = not hasattr(os, "getuid") or os.fstat(file.fileno()).st_uid == os.getuid()
            return file.read() if is_ours else b""
    except OSError:
        return b""


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
