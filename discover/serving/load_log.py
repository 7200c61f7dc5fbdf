"""Follows a server's log through the load, and keeps nothing that a client sent."""

import re
from collections import deque

from discover._log import log
from discover.backends import is_host_buffer, of_device
from discover.records.text import MIB

_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute|output|LoRA) buffer size = +(\d+\.?\d*) MiB")
_RESPONSE = re.compile(r'[^"]*: response: ')  # not within a string of the request's body
_OFFLOADED = re.compile(r"offloaded (\d+)/\d+ layers")
_LOADED = re.compile(r"[^=]*: model loaded(\\n.*)?$")  # with an = it is the model's own metadata
_ABOUT_A_CLIENT = re.compile(r"request:|response:|unauthorized: |\(CORS\) ", re.I)


class LoadLog:
    def __init__(self) -> None:
        self._in_request = False
        # By buffer, kind, and the model or context that it belongs to: a draft model has its own.
        self._buffers: dict[tuple[str, str, int], int] = {}
        self._models = self._contexts = 0
        self.last_lines: deque[str] = deque(maxlen=100)
        self.gpu_layers: int | None = None  # of the main model
        self.projector_is_on_cpu = False
        self.has_begun_weights = False
        self.is_loaded = False  # from then on, any line may hold a prompt

    def read(self, line: str) -> bool:
        """Whether the line is about the load, and not about a client."""
        if match := _BUFFER.search(line):
            self._add_buffer(match[1], match[2], round(float(match[3]) * MIB))
        elif match := _OFFLOADED.search(line):
            self._models += 1
            self.gpu_layers = int(match[1]) if self._models == 1 else self.gpu_layers
        elif "loading model tensors" in line:
            self.has_begun_weights = True
        elif "CLIP using CPU backend" in line:
            self.projector_is_on_cpu = True
        elif "constructing llama_context" in line:
            self._contexts += 1
        elif "fitting params to free memory took" in line:  # all so far was its dry run
            self._buffers, self._models = {}, 0
        elif _LOADED.match(line):
            self.is_loaded = True
        # A verbose server prints the body of a request that arrives early, over many lines.
        if self._in_request or "request:  " in line:
            self._in_request = not _RESPONSE.match(line)
            return False
        if _ABOUT_A_CLIENT.search(line):
            return False
        self.last_lines.append(line)
        log("TRACE", f"llama-server: {line}")
        return True

    @property
    def has_buffers(self) -> bool:
        """A dry run logs buffers too, but with no weights."""
        return any(size for (_, kind, _), size in self._buffers.items() if kind == "model")

    @property
    def has_gpu_weights(self) -> bool:
        models = [buffer for buffer, kind, _ in self._buffers if kind == "model"]
        return not all(map(is_host_buffer, models))

    @property
    def draft_is_on_cpu(self) -> bool:
        own = [buffer for buffer, kind, model in self._buffers if kind == "model" and model > 1]
        return bool(own) and all(map(is_host_buffer, own))

    def allocated(self, device: str) -> tuple[int, int]:
        """The weights on a device, and its other buffers."""
        own = self._on(device)
        weights = sum(size for (kind, _), size in own if kind == "model")
        return weights, sum(size for _, size in own) - weights

    def main_model_bytes(self, device: str) -> int:
        return sum(
            size for (kind, model), size in self._on(device) if kind == "model" and model < 2
        )

    @property
    def unmapped_host_bytes(self) -> int:
        return sum(
            size
            for (buffer, _, _), size in self._buffers.items()
            if is_host_buffer(buffer) and buffer != "CPU_Mapped"
        )

    def _on(self, device: str) -> list[tuple[tuple[str, int], int]]:
        wanted = of_device(device)  # OpenCL's device is GPUOpenCL
        return [
            ((kind, owner), size)
            for (buffer, kind, owner), size in self._buffers.items()
            if of_device(buffer.split("_")[0]) == wanted and not is_host_buffer(buffer)
        ]

    def _add_buffer(self, buffer: str, kind: str, size: int) -> None:
        key = (buffer, kind, self._models if kind == "model" else self._contexts)
        # Compute buffers are logged again when resized; the others come in several parts.
        self._buffers[key] = size + (0 if kind == "compute" else self._buffers.get(key, 0))
