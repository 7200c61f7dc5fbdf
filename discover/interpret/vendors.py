"""What each maker's cards need in order to be used."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from discover.records.recording import Card, Machine


class Vendor(NamedTuple):
    name: str
    pci_vendor: int
    backend: str  # its own; Vulkan serves them all
    kernel_drivers: tuple[str, ...]
    device_files: tuple[str, ...]
    marks: str  # words in its cards' descriptions
    docker_flags: str

    def made(self, description: str) -> bool:
        return bool(re.search(self.marks, description))

    def cards(self, machine: Machine) -> Sequence[Card]:
        """Those that its driver knows."""
        if self.backend == "CUDA":
            return machine.nvml.cards if machine.nvml else ()
        return machine.amd_cards if self.backend == "ROCm" else ()


_RENDER = "/dev/dri/renderD"
VENDORS = (
    Vendor(
        "NVIDIA", 0x10DE, "CUDA", ("nvidia",), ("/dev/nvidia",), "NVIDIA|Quadro|Tesla", "--gpus all"
    ),
    Vendor(
        "AMD",
        0x1002,
        "ROCm",
        ("amdgpu",),
        ("/dev/kfd", _RENDER),
        "AMD|Radeon",
        "--device /dev/kfd --device /dev/dri",
    ),
    Vendor("Intel", 0x8086, "SYCL", ("i915", "xe"), (_RENDER,), "Intel", "--device /dev/dri"),
)


def lacks_card_for(backend: str, machine: Machine) -> bool:
    """Whether the evidence shows that the machine has no card that `backend` could use."""
    makers = [vendor for vendor in VENDORS if backend in (vendor.backend, "Vulkan")]
    if machine.pci_cards is None or not makers:
        return False
    on_bus = {card.vendor for card in machine.pci_cards}
    return not any(vendor.pci_vendor in on_bus or vendor.cards(machine) for vendor in makers)
