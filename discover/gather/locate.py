"""Finds llama-server and its backend libraries by name, without opening them."""

import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from discover.gather.options import ScanOptions, absolute
from discover.interpret.backends import backend_of_library
from discover.records.errors import DiscoveryError, InputError
from discover.records.recording import Installation, Library

_OLLAMA_FOLDERS = {
    "linux": ["/usr/local/lib/ollama", "/usr/lib/ollama"],
    "darwin": ["/Applications/Ollama.app/Contents/Resources", "/opt/homebrew/lib/ollama"],
    "win32": [r"%LOCALAPPDATA%\Programs\Ollama\lib\ollama"],
}


def locate(options: ScanOptions, environment: Mapping[str, str]) -> Installation:
    """Libraries come back as `variants`, until `read_libraries` has looked inside them."""
    lib_dirs = [Path(folder) for folder in options.lib_dirs]
    for folder in lib_dirs:
        _check_folder(folder)
    server = _find_server(options, environment)
    home = server.resolve().parent  # ggml looks beside the real file, not beside a link to it

    libraries = _libraries_in([home, home.parent / "lib"])
    extra_dirs = []
    for folder in lib_dirs:
        own = [replace(each, requested=True) for each in _libraries_in([folder])]
        below = _libraries_in(_subfolders(folder))
        libraries = own + libraries + below
        if not own and not below:
            extra_dirs.append(str(folder))
    if len(extra_dirs) == len(lib_dirs):
        libraries += _libraries_in(_subfolders(home))
        if server.parent != home:
            libraries += _libraries_in([server.parent, *_subfolders(server.parent)])
        if inherited := environment.get("GGML_BACKEND_PATH"):
            path = Path(absolute(inherited))
            backend = backend_of_library(path.name) or path.stem
            libraries.insert(0, Library(backend, str(path), str(path.parent), requested=True))

    unique: dict[tuple[str, str], Library] = {}
    for library in libraries:
        unique.setdefault((library.backend, os.path.realpath(library.folder)), library)
    return Installation(str(server), str(home), (), tuple(unique.values()), tuple(extra_dirs))


def names_in(folder: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _check_folder(folder: Path) -> None:
    try:
        os.listdir(folder)
    except OSError as error:
        raise InputError(f"cannot use {folder} as a library folder: {error.strerror}") from None


def _find_server(options: ScanOptions, environment: Mapping[str, str]) -> Path:
    name = "llama-server.exe" if options.platform == "win32" else "llama-server"
    search_path = environment.get("PATH", "")
    if options.llama_server is not None:
        given = options.llama_server
        on_path = None if os.path.exists(given) else shutil.which(given, path=search_path)
        return _executable(Path(absolute(on_path or given)))

    near = [p for d in map(Path, options.lib_dirs) for p in (d, d.parent, d.parent / "bin")]
    for folder in near:
        if os.path.isfile(folder / name):
            return _executable(folder / name)
    ollama = map(os.path.expandvars, _OLLAMA_FOLDERS.get(options.platform, []))
    folders = [*filter(None, search_path.split(os.pathsep)), *ollama]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return Path(absolute(found))
    places = [*map(str, dict.fromkeys(near)), "PATH"]
    raise _not_found(
        f"No {name} was found in {', '.join(places)} or Ollama's folders.",
        "Install llama.cpp, or give the server's path with --llama-server.",
    )


def _executable(path: Path) -> Path:
    if not os.path.isfile(path):
        cause = "is a folder" if os.path.isdir(path) else "does not exist"
        raise _not_found(f"{path} {cause}.", "Give --llama-server the path of the executable.")
    if not os.access(path, os.X_OK):
        raise _not_found(f"{path} is not executable.", "Make it executable with chmod +x.")
    return path


def _not_found(message: str, fix: str) -> DiscoveryError:
    return DiscoveryError.from_problem("server_not_found", message, fix)


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            return sorted(Path(entry.path) for entry in entries if os.path.isdir(entry))
    except OSError:
        return []


def _libraries_in(folders: Iterable[Path]) -> list[Library]:
    """Shortest name first, so that `libggml-cuda.so` stands for its versioned twins."""
    return [
        Library(backend, str(folder / name), str(folder))
        for folder in folders
        for name in sorted(names_in(folder), key=len)
        if "ggml-" in name and (backend := backend_of_library(name))
    ]
