"""The environment variables that bear on which devices a process sees."""

import re
from collections.abc import Mapping, Sequence

from discover.records.recording import Card

CUDA_MASK = "CUDA_VISIBLE_DEVICES"
VULKAN_MASK = "GGML_VK_VISIBLE_DEVICES"
ROCR_MASK = "ROCR_VISIBLE_DEVICES"
# HIP applies the first of these that is set, to the cards that ROCR_MASK leaves.
HIP_MASKS = ("HIP_VISIBLE_DEVICES", CUDA_MASK, "GPU_DEVICE_ORDINAL")
HIDE_ALL = "-1"  # Windows cannot hold an empty variable
HIDE_CUDA_AND_ROCM = {CUDA_MASK: HIDE_ALL, HIP_MASKS[0]: HIDE_ALL}
DEVICE_COUNT = "GGML_CUDA_DEVICES"  # fewer than the cards hides some; more splits them
METAL_TENSOR_OFF = "GGML_METAL_TENSOR_DISABLE"

_RECORDED = re.compile(
    r"(CUDA|HIP|ROCR|MUSA|GGML_VK)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|CUDA_DEVICE_ORDER"
    r"|GGML_(CUDA|METAL)_DEVICES|GGML_CUDA_ENABLE_UNIFIED_MEMORY|GGML_METAL_TENSOR_DISABLE"
    r"|GGML_DISABLE_VULKAN|HSA_OVERRIDE_GFX_VERSION(_\d+)?|ONEAPI_DEVICE_SELECTOR"
)


def loader_variable(platform: str | None) -> tuple[str, str]:
    """The variable that the dynamic loader searches, and its separator."""
    if platform == "win32":
        return "PATH", ";"
    return "DYLD_LIBRARY_PATH" if platform == "darwin" else "LD_LIBRARY_PATH", ":"


def loader_folders(platform: str | None, environment: Mapping[str, str]) -> list[str]:
    """Without empty entries, which would mean the working folder."""
    name, separator = loader_variable(platform)
    return [folder for folder in environment.get(name, "").split(separator) if folder]


def variant_environment(
    environment: Mapping[str, str],
    platform: str | None,
    lib_dirs: Sequence[str],
    backend_path: str | None,
) -> dict[str, str]:
    """`environment`, changed so that llama-server loads one variant and no other."""
    env = {name: value for name, value in environment.items() if name != "GGML_BACKEND_PATH"}
    loader, separator = loader_variable(platform)
    folders = filter(None, [*lib_dirs, *loader_folders(platform, environment)])
    env[loader] = separator.join(dict.fromkeys(folders))
    return env | ({"GGML_BACKEND_PATH": backend_path} if backend_path else {})


def worth_recording(platform: str, environment: Mapping[str, str]) -> dict[str, str]:
    loader = loader_variable(platform)[0]
    return {
        name: value
        for name, value in sorted(environment.items())
        if name == loader or _RECORDED.fullmatch(name)
    }


def hip_mask(environment: Mapping[str, str]) -> str | None:
    return next((name for name in HIP_MASKS if name in environment), None)


def cuda_visible(cards: Sequence[Card], environment: Mapping[str, str]) -> list[Card] | None:
    """The NVML cards that the mask leaves, or None if only the CUDA driver can tell."""
    mask = environment.get(CUDA_MASK)
    same_order = (
        environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({c.name for c in cards}) <= 1
    )
    if mask and not same_order and any(entry.strip().isdecimal() for entry in mask.split(",")):
        return None
    return _apply(mask, cards)


def rocm_visible(cards: Sequence[Card], environment: Mapping[str, str]) -> list[Card]:
    lower = _apply(environment.get(ROCR_MASK), cards)
    return _apply(environment.get(hip_mask(environment) or ""), lower)


def _apply(mask: str | None, cards: Sequence[Card]) -> list[Card]:
    """Entries are positions or unique UUID prefixes; a bad one ends the list."""
    if mask is None:
        return list(cards)
    kept = []
    for entry in map(str.strip, mask.split(",")):
        matches = [
            card
            for position, card in enumerate(cards)
            if entry == str(position) or (entry and (card.uuid or "").startswith(entry))
        ]
        if len(matches) != 1:
            break
        kept += matches
    return kept
