"""Our side of the native probe: what to ask it, and what it answered."""

import ast
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from discover.backends import BACKENDS
from discover.gather import native_probe
from discover.gather.locate import names_in
from discover.interpret.variables import loader_folders
from discover.records.recording import (
    Card,
    ChildRun,
    Driver,
    Findings,
    GgmlDevice,
    Installation,
    Library,
    Memory,
)
from discover.records.values import Version

_LIBRARY_FILE = r"(lib)?{}(\.\d+)*\.(so(\.\d+)*|dylib|dll)"


def probe_argv(request: dict[str, Any]) -> list[str]:
    """It is imported, since a script would be compiled afresh each time."""
    folder = os.path.dirname(native_probe.__file__)
    code = f"import sys; sys.path.append({folder!a}); import native_probe as p; p.main({request!a})"
    return [sys.executable, "-I", "-S", "-B", "-c", code]


def probe_request(
    installation: Installation, variant: Library | None, env: Mapping[str, str], platform: str
) -> dict[str, Any]:
    libraries = [*installation.builtin, *([variant] if variant else [])]
    lib_dirs = installation.lib_dirs(variant)
    prefix = Path(installation.folder).parent
    folders = [
        *lib_dirs,
        *map(str, (prefix / "lib", prefix / "lib64", *prefix.glob("lib/*-linux-gnu"))),
        *loader_folders(platform, env),
    ]
    ggml = _find("ggml", folders)
    if ggml and platform == "win32":  # elsewhere the first library leads to the second
        ggml += _find("ggml-base", folders)
    loaded = {library.backend for library in libraries}
    is_static = not ggml and not libraries  # so it could hold any backend
    drivers, wanted = {}, []
    for backend in BACKENDS:
        if names := backend.driver_files(platform):
            bundled = [os.path.join(folder, name) for folder in lib_dirs for name in names]
            drivers[backend.name] = [*filter(os.path.exists, bundled), *names]
            # Only a driver knows which cards its mask leaves to other backends.
            if is_static or backend.name in loaded or backend.masks(env, False):
                wanted.append(backend.name)
    return {
        "drivers": drivers,
        "wanted": wanted,
        # For the others, asking for memory and address would create a context.
        "describe": [backend.name for backend in BACKENDS if backend.reports_discrete],
        "ggml": ggml,
        "folder": installation.folder,
        "expected": {library.path: library.backend for library in libraries},
    }


def read_findings(run: ChildRun) -> tuple[ChildRun, Findings]:
    """Take the findings out of the probe's output, leaving whatever else it printed."""
    findings, other = Findings(), []
    for line in run.stdout:
        try:
            findings = _with(findings, *ast.literal_eval(line.split(native_probe.MARK, 1)[1]))
        except Exception:  # garbage can make literal_eval raise anything, even MemoryError
            other.append(line)
    return replace(run, stdout=tuple(other)), findings


def _with(found: Findings, path: str, value: Any) -> Findings:
    """One more line's worth. A driver's line comes before those of its cards."""
    match path.split("."):
        case ["drivers"]:
            added = {name: Driver(**_versioned(each)) for name, each in value.items()}
            return replace(found, drivers=found.drivers | added)
        case [name, "cards"]:
            driver = found.drivers[name]
            driver = replace(driver, cards=(*driver.cards, Card(**_versioned(value))))
            return replace(found, drivers=found.drivers | {name: driver})
        case ["devices"]:
            memory = Memory(**value["memory"]) if "memory" in value else None
            device = GgmlDevice(**value | {"memory": memory})
            return replace(found, devices=(*found.devices, device))
        case ["features" | "load_errors"]:
            return replace(found, **{path: getattr(found, path) | value})
        case ["complete"]:
            return replace(found, complete=True)
    raise ValueError(path)


def _versioned(fields: dict[str, Any]) -> dict[str, Any]:
    names = ("cuda_version", "compute_capability")
    return fields | {name: Version.parse(fields[name]) for name in names if fields.get(name)}


def _find(stem: str, folders: Iterable[str]) -> list[str]:
    """The path of the first library of that name, as a list of one or none."""
    pattern = re.compile(_LIBRARY_FILE.format(stem))
    for folder in folders:
        if names := list(filter(pattern.fullmatch, names_in(folder))):
            return [os.path.join(folder, min(names, key=len))]
    return []
