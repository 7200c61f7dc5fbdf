"""How large the context is in each layer, at any length."""

from collections.abc import Sequence

from discover.planning import arguments as flags
from discover.planning.layout import Pieces, sums
from discover.planning.measurement import Cache, Measurement
from discover.planning.request import Request

_BYTES_PER_VALUE = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 1.0625}
_SMALLER_TYPES = 0.5625
_WINDOW_PERIOD = 4  # how often a windowed model has a full layer is in llama.cpp, not the header


class Context:
    def __init__(
        self, request: Request, pieces: Pieces, measurements: Sequence[Measurement]
    ) -> None:
        self._request, self._pieces = request, pieces
        self.caches = _measured(request, measurements) if measurements else _guessed(request)
        heads = request.model.by_layer("attention.head_count_kv")
        self._shares = [_shares(cache, heads) for cache in self.caches]
        self.grows = any(cache.cells and not cache.most_cells for cache in self.caches)

    def by_layer(self, ctx_size: int) -> list[int]:
        cells = self._request.cells(ctx_size)
        sizes = [0] * (self._pieces.layers + 1)
        for cache, shares in zip(self.caches, self._shares, strict=True):
            size = cache.size_at(cells)
            for layer, share in shares.items():
                sizes[layer] += int(size * share) + 1
        return sizes

    def sums(self, ctx_size: int) -> list[int]:
        """Over the row of pieces. A layer's context goes where its first piece does."""
        over_layers = sums(self.by_layer(ctx_size))
        return [over_layers[count] for count in self._pieces.layers_before]

    def caches_of(self, layers: range) -> frozenset[int]:
        """Which of the caches these layers use."""
        return frozenset(
            index
            for index, shares in enumerate(self._shares)
            if any(layer in shares for layer in layers)
        )


def _shares(cache: Cache, heads: Sequence[int]) -> dict[int, float]:
    """Equal, except that attention goes by each layer's number of heads."""
    weights = {
        layer: (heads[layer] or 1) if cache.cells else 1
        for layer in cache.layers
        if layer < len(heads)
    }
    total = sum(weights.values())
    return {layer: weight / total for layer, weight in weights.items()}


def _measured(request: Request, measurements: Sequence[Measurement]) -> tuple[Cache, ...]:
    longest = max(measurements, key=lambda each: each.ctx_size)  # it shows the most of a window
    if longest.model.caches:
        return longest.model.caches
    # The log did not name them, so take every layer to be alike.
    size = sum(row.context for row in (*longest.model.cards, longest.model.host))
    return (Cache(tuple(range(request.model.layers)), size, request.cells(longest.ctx_size)),)


def _guessed(request: Request) -> tuple[Cache, ...]:
    """From the header alone: good enough to choose what the first dry run measures."""
    model = request.model
    head_size = model.number("embedding_length") // max(model.number("attention.head_count"), 1)
    head = 0.0
    for option, length in ((flags.K_TYPE, "key_length"), (flags.V_TYPE, "value_length")):
        per_value = _BYTES_PER_VALUE.get(request.args.value(option) or "f16", _SMALLER_TYPES)
        head += per_value * (model.number(f"attention.{length}") or head_size)
    heads = model.by_layer("attention.head_count_kv")
    if not any(heads):
        heads = model.by_layer("attention.head_count")
    period = model.number("full_attention_interval") or 1
    if model.number("attention.sliding_window") and not request.args.is_on(flags.FULL_WINDOW):
        period = _WINDOW_PERIOD
    layers = tuple(at for at, count in enumerate(heads) if count and (at + 1) % period == 0)
    per_cell = round(head * sum(heads[layer] for layer in layers)) * request.streams
    return (Cache(layers, per_cell, 1),) if layers else ()
