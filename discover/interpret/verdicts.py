"""Whether a backend library has code that a card can run."""

import re
from typing import Literal, NamedTuple

from discover.records.recording import Card, CudaCode, Library
from discover.records.values import Version

_ZSTD_NEEDS = Version(12, 4)
_FIRST_DRIVERS = {
    (12, 0): 525, (12, 1): 530, (12, 2): 535, (12, 3): 545, (12, 4): 550, (12, 5): 555,
    (12, 6): 560, (12, 7): 565, (12, 8): 570, (12, 9): 575, (13, 0): 580, (13, 1): 590,
}  # fmt: skip
_GENERIC_TARGETS = {
    "gfx9-generic": "gfx90[02469c]",
    "gfx9-4-generic": "gfx9(42|50)",
    "gfx10-1-generic": "gfx101.",
    "gfx10-3-generic": "gfx103.",
    "gfx11-generic": "gfx11..",
    "gfx12-generic": "gfx120.",
}


class Refusal(NamedTuple):
    code: Literal["cuda_arch_unsupported", "driver_too_old", "gfx_unsupported"]
    reason: str  # completes a sentence that begins with the card's name
    fix: str


Verdict = Literal["native", "jit", "unverified"] | Refusal


def runtime_of(library: Library | None) -> Version | None:
    text = library.cuda_runtime_version if library else None
    match = re.match(r"(\d{1,4})(?:\.(\d{1,4}))?", text or "")
    return Version(int(match[1]), int(match[2] or 0)) if match else None


def can_start(library: Library | None, driver: Version | None) -> bool:
    """A CUDA runtime starts on any driver of its own major version or later."""
    runtime = runtime_of(library)
    return not runtime or not driver or driver.major >= runtime.major


def driver_for(cuda: Version) -> str:
    first = _FIRST_DRIVERS.get(cuda)
    return f"CUDA {cuda}" + (f" (driver {first} or later)" if first else "")


def cuda_verdict(
    card: Card, library: Library | None, driver: Version | None, archs: str | None = None
) -> Verdict:
    capability = card.compute_capability
    if capability is None:
        return "unverified"
    if not library or not library.cuda_code:
        # ARCHS does not tell SASS from PTX, so only "older than all of them" is certain.
        listed = [divmod(int(arch) // 10, 10) for arch in re.findall(r"\d{3,4}", archs or "")]
        if listed and capability < min(listed):
            return _unsupported(capability, [Version(*arch) for arch in listed])
        return "unverified"

    usable = [code for code in library.cuda_code if _runs_on(code, capability, card.integrated)]
    if not usable:
        return _unsupported(capability, [code.architecture for code in library.cuda_code])
    needs = {code: _cuda_needed(code, library) for code in usable}
    loadable = {code.kind for code, needed in needs.items() if not driver or needed <= driver}
    if not loadable:
        needed = driver_for(min(needs.values()))
        return Refusal(
            "driver_too_old",
            f"needs {needed} to load this build's code, but the driver supports CUDA {driver}",
            f"Update the NVIDIA driver to {needed}, or use a build made with CUDA {driver}.",
        )
    return "native" if "sass" in loadable else "jit" if driver else "unverified"


def _runs_on(code: CudaCode, capability: Version, integrated: bool | None) -> bool:
    if code.suffix == "a" or (integrated and code.kind == "sass"):
        return code.architecture == capability
    if code.suffix == "f" or code.kind == "sass":
        return code.architecture.major == capability.major and code.architecture <= capability
    return code.architecture <= capability


def _cuda_needed(code: CudaCode, library: Library) -> Version:
    needs = [_ZSTD_NEEDS if code.zstd else Version(0, 0)]
    if runtime := runtime_of(library):
        needs.append(Version(runtime.major, 0))
    if isa := code.ptx_isa:
        # PTX 7.x came with CUDA 11.x and so on, but CUDA 12.6 kept PTX 8.5.
        needs.append(Version(isa.major + 4, isa.minor + (isa.major == 8 and isa.minor > 5)))
    return max(needs)


def _unsupported(capability: Version, built: list[Version]) -> Refusal:
    targets = ", ".join(map(str, sorted(set(built))))
    return Refusal(
        "cuda_arch_unsupported",
        f"has compute capability {capability}, and this build has code only for {targets}",
        f"Use a Vulkan build, or one made with -DCMAKE_CUDA_ARCHITECTURES="
        f"{capability.major}{capability.minor}"
        + (" and CUDA 12 or older." if capability < (7, 5) else "."),
    )


def gfx_name(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def gfx_override(environment: dict[str, str]) -> str | None:
    value = environment.get("HSA_OVERRIDE_GFX_VERSION", "").strip()
    match = re.fullmatch(r"(\d{1,2})\.(\d{1,2})\.(\d{1,2})", value)
    return gfx_name(*map(int, match.groups())) if match else None


def rocm_verdict(target: str | None, library: Library | None) -> Verdict:
    """Never "native": rocBLAS having kernels does not prove that libggml-hip has them."""
    bundled = library.rocblas_targets if library else ()
    if not target or not bundled or any(_covers(kernels, target) for kernels in bundled):
        return "unverified"
    fix = f"Use a Vulkan build, or a ROCm build whose rocBLAS has {target}."
    family = next((each for each in _GENERIC_TARGETS if _covers(each, target)), target)
    for relative in sorted(bundled):
        parts = re.fullmatch(r"gfx(\d{1,2})([0-9a-f])([0-9a-f])", relative)
        if parts and _covers(family, relative):
            override = f"{parts[1]}.{int(parts[2], 16)}.{int(parts[3], 16)}"
            fix = f"Set HSA_OVERRIDE_GFX_VERSION={override} to run it as {relative}."
            fix += " That applies to every AMD card, so mask any of another kind."
            break
    reason = f"is {target}, and the bundled rocBLAS has kernels only for {', '.join(bundled)}"
    return Refusal("gfx_unsupported", reason, fix)


def _covers(kernels: str, target: str) -> bool:
    members = _GENERIC_TARGETS.get(kernels)
    return kernels == target or bool(members and re.fullmatch(members, target))
