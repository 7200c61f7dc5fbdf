"""The native probe: asks ggml, CUDA and HIP about devices, and creates no context.

It runs in a child with the standard library only. Each finding is printed at once as a line of
`[path, value]`, so a crash in one library keeps what the others said. Importing json, re or typing
would nearly double the child's start-up, so requests and findings are Python literals.
"""

from __future__ import annotations

import ctypes
import os
import struct
from ctypes import CDLL, POINTER, byref, c_char_p, c_int, c_size_t, c_void_p

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

MARK = "finding: "
_NO_DEVICE = 100  # in CUDA and HIP alike
_CUDA_INTEGRATED, _CUDA_MAJOR, _CUDA_MINOR, _HIP_INTEGRATED = 18, 75, 76, 16
_GGML_GPU, _GGML_IGPU = 1, 2


class _Feature(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),  # from interface version 2; flags lie here before that
        ("room_to_grow", ctypes.c_char * 256),
    )


def emit(path: str, value: object) -> None:
    os.write(1, f"\n{MARK}{[path, value]!a}\n".encode())


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def load_first(paths: list[str]) -> CDLL | None:
    for path in paths:
        try:
            return load(path)
        except OSError:
            continue
    return None


def load(path: str) -> CDLL:
    return CDLL(path, winmode=0)  # 0 makes Windows search PATH, as it does for the server


def ask_text(function: Any, device: int) -> str | None:
    buffer = ctypes.create_string_buffer(256)
    return None if function(buffer, len(buffer), device) else text(buffer.value)


def ask_number(function: Any, *args: int) -> int | None:
    value = c_size_t()  # zeroed and little-endian, so it takes an int as well
    return None if function(byref(value), *args) else value.value


def probe_cuda(cuda: CDLL) -> None:
    status = cuda.cuInit(0)
    version = ask_number(cuda.cuDriverGetVersion)
    driver = {
        "cuda_version": f"{version // 1000}.{version % 1000 // 10}" if version else None,
        "error": f"cuInit returned {status}" if status not in (0, _NO_DEVICE) else None,
    }
    count = 0 if status else ask_number(cuda.cuDeviceGetCount) or 0
    cards = [cuda_card(cuda, ask_number(cuda.cuDeviceGet, i) or 0) for i in range(count)]
    emit_driver("CUDA", driver, cards)


def cuda_card(cuda: CDLL, device: int) -> dict[str, object]:
    major, minor, integrated = (
        ask_number(cuda.cuDeviceGetAttribute, attribute, device)
        for attribute in (_CUDA_MAJOR, _CUDA_MINOR, _CUDA_INTEGRATED)
    )
    name = ask_text(cuda.cuDeviceGetName, device)
    raw = ctypes.create_string_buffer(16)
    # Only the second version tells MIG slices apart.
    failed = getattr(cuda, "cuDeviceGetUuid_v2", cuda.cuDeviceGetUuid)(raw, device)
    uuid = "-".join(part.hex() for part in struct.unpack("4s2s2s2s6s", raw.raw))
    return {
        "name": name,
        "uuid": None if failed else f"{'MIG' if ' MIG ' in (name or '') else 'GPU'}-{uuid}",
        "pci_id": (ask_text(cuda.cuDeviceGetPCIBusId, device) or "").lower() or None,
        "total_bytes": ask_number(cuda.cuDeviceTotalMem_v2, device),
        "integrated": None if integrated is None else bool(integrated),
        "compute_capability": f"{major}.{minor}" if major and minor is not None else None,
    }


def probe_hip(hip: CDLL) -> None:
    count = c_int()
    status = hip.hipGetDeviceCount(byref(count))
    error = f"hipGetDeviceCount returned {status}" if status not in (0, _NO_DEVICE) else None
    cards = [hip_card(hip, device) for device in range(0 if status else count.value)]
    emit_driver("ROCm", {"error": error}, cards)


def hip_card(hip: CDLL, device: int) -> dict[str, object]:
    import re

    properties = ctypes.create_string_buffer(8192)
    describe = getattr(hip, "hipGetDevicePropertiesR0600", None) or hip.hipGetDeviceProperties
    describe(properties, device)
    # The struct's layout changes between releases, but only one field after the name looks so.
    target = re.search(rb"gfx[0-9][0-9a-z-]+", properties.raw[256:])
    uuid = ctypes.create_string_buffer(17)  # HIP writes hex digits, or "XX" if the card has none
    hip.hipDeviceGetUuid(uuid, device)
    integrated = ask_number(hip.hipDeviceGetAttribute, _HIP_INTEGRATED, device)
    return {
        "name": ask_text(hip.hipDeviceGetName, device),
        "uuid": f"GPU-{text(uuid.value)}" if re.fullmatch(rb"[0-9a-f]{16}", uuid.value) else None,
        "pci_id": (ask_text(hip.hipDeviceGetPCIBusId, device) or "").lower() or None,
        "total_bytes": ask_number(hip.hipDeviceTotalMem, device),
        "integrated": None if integrated is None else bool(integrated),
        "gfx_target": text(target[0]) if target else None,
    }


def emit_driver(name: str, driver: object, cards: list[dict[str, object]]) -> None:
    emit("drivers", {name: driver})
    for card in cards:  # one to a line, since long lines are cut
        emit(f"{name}.cards", card)


class Ggml:
    def __init__(self, paths: list[str]) -> None:
        self._libraries = [load(path) for path in paths]

    def call(self, name: str, result: object, *args: object) -> Any:
        name = f"ggml_backend_{name}"
        function = next(getattr(lib, name) for lib in self._libraries if hasattr(lib, name))
        function.restype = result
        return function(*args)


def probe_ggml(request: dict[str, Any]) -> set[str]:
    """Gives the registered backends."""
    paths = request["ggml"]
    try:
        ggml = Ggml(paths)
    except OSError as error:
        emit("load_errors", {paths[0]: str(error)})
        return set()
    ggml.call("load_all_from_path", None, os.fsencode(request["folder"]))
    if not ggml.call("reg_by_name", c_void_p, b"CPU"):  # a distribution keeps plug-ins elsewhere
        ggml.call("load_all", None)
    registered = set()
    for index in range(ggml.call("reg_count", c_size_t)):
        registry = c_void_p(ggml.call("reg_get", c_void_p, c_size_t(index)))
        name = text(ggml.call("reg_name", c_char_p, registry))
        registered.add(name)
        emit("features", {name: {} if name == "CPU" else features(ggml, registry)})
        for position in range(ggml.call("reg_dev_count", c_size_t, registry)):
            device = c_void_p(ggml.call("reg_dev_get", c_void_p, registry, c_size_t(position)))
            version = ctypes.cast(registry, POINTER(c_int))[0]
            emit("devices", ggml_device(ggml, device, version, name in request["describe"]))
    for path, name in request["expected"].items():
        if name not in registered:
            try:
                load(path)  # ggml keeps the loader's reason to itself
            except OSError as error:
                emit("load_errors", {path: str(error)})
    return registered


def features(ggml: Ggml, registry: c_void_p) -> dict[str, str]:
    address = ggml.call("reg_get_proc_address", c_void_p, registry, b"ggml_backend_get_features")
    found: dict[str, str] = {}
    if address and (pairs := ctypes.CFUNCTYPE(POINTER(_Feature), c_void_p)(address)(registry)):
        for pair in pairs:  # a C array has no length: it ends at a null name
            if not pair.name:
                break
            found[text(pair.name)] = text(pair.value)[:200]
    return found


def ggml_device(ggml: Ggml, device: c_void_p, version: int, in_full: bool) -> dict[str, object]:
    kind = ggml.call("dev_type", c_int, device)
    is_igpu = kind == _GGML_IGPU and version >= 2  # in version 1 that number meant a math library
    found: dict[str, object] = {
        "name": text(ggml.call("dev_name", c_char_p, device)),
        "description": text(ggml.call("dev_description", c_char_p, device)),
        "kind": "igpu" if is_igpu else "gpu" if kind == _GGML_GPU else "other",
    }
    if in_full:
        properties = _Properties()
        ggml.call("dev_get_props", None, device, byref(properties))
        found["memory"] = {"total_bytes": properties.total, "free_bytes": properties.free}
        found["pci_id"] = (text(properties.device_id) or None) if version >= 2 else None
    return found


PROBES = {"CUDA": probe_cuda, "ROCm": probe_hip}


def main(request: dict[str, Any]) -> None:
    unasked = dict(request["drivers"])

    def ask_drivers(backends: Iterable[str]) -> None:
        for backend in backends:
            if backend in unasked and (library := load_first(unasked[backend])):
                del unasked[backend]
                PROBES[backend](library)

    ask_drivers(request["wanted"])  # before ggml, which is the likelier to crash
    if request["ggml"]:
        # A library that only the backend's own search path reaches can be found once it is loaded.
        ask_drivers(probe_ggml(request))
    for backend in request["wanted"]:
        if backend in unasked:
            emit_driver(backend, {"error": "the driver library is missing"}, [])
    emit("complete", True)
    os._exit(0)  # drivers are slow to unload, and some crash doing it
