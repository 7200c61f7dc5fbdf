"""What llama.cpp's backends are called, in device names and in file names."""

import re

# By the lower-case word that starts a device's name or ends its library's.
GPU_BACKENDS = {
    "cuda": "CUDA",
    "hip": "ROCm",
    "rocm": "ROCm",
    "musa": "MUSA",
    "vulkan": "Vulkan",
    "metal": "Metal",
    "mtl": "Metal",
    "sycl": "SYCL",
    "cann": "CANN",
    "opencl": "OpenCL",
    "gpuopencl": "OpenCL",
    "webgpu": "WebGPU",
}
KNOWN_BACKENDS = GPU_BACKENDS | {"rpc": "RPC", "blas": "BLAS", "cpu": "CPU"}
CUDA_FAMILY = ("CUDA", "ROCm", "MUSA")  # one source, so they log and fail alike

_NAME = re.compile(r"([A-Za-z]+)(\d{0,6})")
_LIBRARY = re.compile(r"(?:lib)?ggml-([a-z]+)(?:-\w+)?(?:\.\d+)*\.(?:so(?:\.\d+)*|dll|dylib)")


def backend_and_index(name: str, description: str = "") -> tuple[str, int]:
    if match := _NAME.fullmatch(name):
        return KNOWN_BACKENDS.get(match[1].lower(), match[1]), int(match[2] or 0)
    words = re.findall(r"[a-z]+", description.lower())
    return next((KNOWN_BACKENDS[word] for word in words if word in KNOWN_BACKENDS), name), 0


def backend_of_library(file_name: str) -> str | None:
    match = _LIBRARY.fullmatch(file_name)
    return GPU_BACKENDS.get(match[1]) if match else None
