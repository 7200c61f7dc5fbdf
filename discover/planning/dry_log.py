"""Reads the log of llama-server's dry run.

Its table gives each device's total. The lines above the table say which layers have which cache,
and that is what lets one dry run answer for other splits and contexts.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from discover.planning.measurement import Buffers, Cache, Usage
from discover.records.text import MIB

_PATTERNS = {
    "row": r"\| +- (\S+) .*= +(\d+) \+ +(\d+) \+ +(\d+)\)? ",
    "cache_layer": r"llama_(?:kv_cache|memory)\w*[:,] layer +(\d+): dev = ",
    "cache": r"llama_(kv_cache|memory)\w*: size = +(\d+\.\d+) MiB \( *(\d+) cells",
    "window_next": r"creating +SWA KV cache",
    "number": r": (n_ctx_seq|n_ubatch|n_seq_max|n_swa) += (\d+)$",
    "outputs": r"reserving a graph for ubatch .* n_outputs = +(\d+)",
    "unified": r": kv_unified += true",
    "full_window": r"using full-size SWA cache",
    "no_flash": r"flash_attn += (?:disabled|0)|(?i:flash attention).*set to disabled",
    "unused": r"model has unused tensor (\S+)",
    "projector": r"worst-case memory usage of mmproj is (\d+\.\d+) MiB",
    "projector_part": r"\[mtmd\] adding (\d+\.\d+) MiB to fit_params_target for device (\S+)",
    # The real load follows at once.
    "end": r"fitting params to free memory took",
}
# A quick test, since most of a verbose log's thousands of lines say nothing that we need.
_OF_INTEREST = re.compile(r"MiB|= |\||SWA|disabled|unused|took")
_WINDOW_PADDING = 256


@dataclass
class _Pass:
    """The loading of one model and its context."""

    rows: dict[str, Buffers] = field(default_factory=dict)
    caches: list[Cache] = field(default_factory=list)
    numbers: dict[str, int] = field(default_factory=dict)
    layers: list[int] = field(default_factory=list)  # of the cache that is being made
    window_next: bool = False
    unified: bool = False
    full_window: bool = False
    flash_attention: bool = True

    def add_cache(self, is_attention: bool, size: int, cells: int) -> None:
        stream = self.numbers.get("n_ctx_seq", cells)
        if not is_attention:
            cache = Cache(tuple(self.layers), size, 0)
        elif self.window_next and not self.full_window:
            most = cells if cells < stream else max(self._window_cells(), cells)
            cache = Cache(tuple(self.layers), size, cells, most)
        else:  # a compressed cache has fewer cells, but grows with the stream all the same
            cache = Cache(tuple(self.layers), size, stream)
        if cache.layers:
            self.caches.append(cache)
        self.layers, self.window_next = [], False

    def _window_cells(self) -> int:
        if not (window := self.numbers.get("n_swa")):
            return 1 << 31
        sharers = self.numbers.get("n_seq_max", 1) if self.unified else 1
        cells = window * sharers + self.numbers.get("n_ubatch", 0)
        return -(-cells // _WINDOW_PADDING) * _WINDOW_PADDING


class DryLog:
    """Takes lines as they come. Newer builds size a draft or an MTP context in a second pass."""

    def __init__(self, passes_wanted: int) -> None:
        self._wanted = passes_wanted
        self._passes: list[_Pass] = []
        self._current = _Pass()
        self._projector_bytes: int | None = None
        self._projector_parts: dict[str, int] = {}
        self.unused: list[str] = []
        self.is_complete = False

    def read(self, line: str) -> None:
        if self.is_complete or not _OF_INTEREST.search(line):
            return
        for kind, pattern in _PATTERNS.items():
            if match := re.search(pattern, line):
                self._note(kind, match)
                return

    def usage(self, index: int, names: Sequence[str]) -> Usage | None:
        if index >= len(self._passes):
            return None
        found = self._passes[index]
        return Usage(
            cards=tuple(found.rows.get(name, Buffers()) for name in names),
            host=found.rows["Host"],
            caches=tuple(found.caches),
            flash_attention=found.flash_attention,
            micro_batch=found.numbers.get("n_ubatch", 512),
            outputs=found.numbers.get("n_outputs"),
        )

    def projector(self, weight_bytes: int) -> Usage | None:
        """The log gives totals, of which all but the weights is for computing."""
        if self._projector_bytes is None:
            return None
        on_card = sum(size for name, size in self._projector_parts.items() if name != "CPU")
        on_host = max(self._projector_bytes - on_card, 0)
        holder = Buffers(weight_bytes, 0, max((on_card or on_host) - weight_bytes, 0))
        return Usage((holder,), Buffers(compute=on_host)) if on_card else Usage((), holder)

    def _note(self, kind: str, match: re.Match[str]) -> None:
        current = self._current
        match kind:
            case "row":
                # llama.cpp rounds down to whole MiB, and an estimate had better be high.
                current.rows[match[1]] = Buffers(*((int(n) + 1) * MIB for n in match.groups()[1:]))
                if match[1] == "Host":
                    self._passes.append(current)
                    self._current = _Pass()
                    self.is_complete = len(self._passes) == self._wanted
            case "cache_layer":
                current.layers.append(int(match[1]))
            case "cache":
                current.add_cache(match[1] == "kv_cache", _bytes(match[2]), int(match[3]))
            case "window_next":
                current.window_next = True
            case "number":
                current.numbers[match[1]] = int(match[2])
            case "outputs":  # the last graph to be reserved is the largest
                current.numbers["n_outputs"] = int(match[1])
            case "full_window":
                current.full_window = True
            case "unified":
                current.unified = True
            case "no_flash":
                current.flash_attention = False
            case "unused" if not self._passes:
                self.unused.append(match[1])
            case "projector":
                self._projector_bytes = _bytes(match[1])
            case "projector_part":
                self._projector_parts[match[2]] = _bytes(match[1])
            case "end":
                self.is_complete = True


def _bytes(mebibytes: str) -> int:
    return math.ceil((float(mebibytes) + 0.005) * MIB)  # the log rounds to two places
