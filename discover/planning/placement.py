"""What the caller's own flags say about where weights go. These are sized as given."""

import math
import re
from dataclasses import dataclass

from discover.backends import is_host_buffer
from discover.planning import arguments as flags
from discover.planning.arguments import Option, ServerArgs
from discover.records.errors import InputError

EXPERTS = r"\.ffn_(?:up|down|gate|gate_up)_(?:ch)?exps"
_FEED_FORWARD = r"\.ffn_(?:up|down|gate)\."
OPTIONS = (
    *(flags.GPU_LAYERS, flags.TENSOR_SPLIT, flags.SPLIT_MODE, flags.MAIN_GPU),
    *(flags.OVERRIDE_TENSOR, flags.CPU_MOE, flags.N_CPU_MOE, flags.N_CPU_FFN),
)


@dataclass(frozen=True)
class Override:
    pattern: re.Pattern[str]
    device: str | None = None  # None is the host
    below_layer: float = math.inf


@dataclass(frozen=True)
class Placement:
    gpu_layers: int | None  # counting the output layer; None leaves it to the plan
    split: tuple[float, ...]  # empty leaves it to the plan
    main_gpu: int | None  # only where it chooses the one card to use
    mode: str
    overrides: tuple[Override, ...]  # the first that matches a tensor decides
    context_on_host: bool

    @classmethod
    def read(cls, args: ServerArgs) -> "Placement":
        mode = args.given(flags.SPLIT_MODE) or "layer"
        if mode not in ("none", "layer", "row", "tensor"):
            raise InputError(f"--split-mode must be none, layer, row or tensor, not {mode}")
        main_gpu = _integer(flags.MAIN_GPU, args.given(flags.MAIN_GPU) or "0")
        return cls(
            gpu_layers=_gpu_layers(args.given(flags.GPU_LAYERS)),
            split=() if mode == "none" else _split(args.given(flags.TENSOR_SPLIT)),
            main_gpu=main_gpu if mode == "none" and args.has(flags.MAIN_GPU) else None,
            mode=mode,
            overrides=_overrides(args),
            context_on_host=not args.is_on(flags.KV_OFFLOAD, default=True),
        )

    @property
    def is_own(self) -> bool:
        """Whether the caller has placed weights, which leaves the plan none to move."""
        return bool(
            self.gpu_layers is not None or self.split or self.overrides or not self.is_by_layer
        )

    @property
    def is_by_layer(self) -> bool:
        return self.mode in ("layer", "none")

    @property
    def named_devices(self) -> list[str]:
        return list(dict.fromkeys(each.device for each in self.overrides if each.device))

    def override_for(self, tensor: str, layer: int | None) -> Override | None:
        for each in self.overrides:
            if (layer or 0) < each.below_layer and each.pattern.search(tensor):
                return each
        return None


def _gpu_layers(text: str | None) -> int | None:
    if text is None:
        return None
    count = -1 if text == "all" else _integer(flags.GPU_LAYERS, text)
    return count if count >= 0 else 1 << 30


def _split(text: str | None) -> tuple[float, ...]:
    try:
        shares = tuple(map(float, re.split(r"[,/]+", text))) if text else ()
    except ValueError:
        shares = (math.nan,)
    if not all(0 <= share < 1e30 for share in shares):
        raise InputError(f"--tensor-split must be a list of shares such as 3,1, not {text}")
    return shares if any(shares) else ()  # all zeros is the server's default


def _overrides(args: ServerArgs) -> tuple[Override, ...]:
    overrides: list[Override] = []
    options = (flags.OVERRIDE_TENSOR, flags.CPU_MOE, flags.N_CPU_MOE, flags.N_CPU_FFN)
    for option, words in args.each(*options):
        if option is flags.OVERRIDE_TENSOR:
            overrides += map(_override, words[1].split(","))
        elif option is flags.CPU_MOE:
            overrides.append(Override(re.compile(EXPERTS)))
        elif layers := _integer(option, words[1]):
            pattern = EXPERTS if option is flags.N_CPU_MOE else _FEED_FORWARD
            overrides.append(Override(re.compile(rf"blk\.\d+{pattern}"), below_layer=layers))
    return tuple(overrides)


def _override(text: str) -> Override:
    pattern, equals, target = text.partition("=")
    if not equals or not target:
        raise InputError(f"--override-tensor takes PATTERN=DEVICE, not {text}")
    try:
        return Override(re.compile(pattern), None if is_host_buffer(target) else target)
    except (re.error, OverflowError, FutureWarning) as error:
        raise InputError(f"--override-tensor has a bad pattern, {pattern}: {error}") from None


def _integer(option: Option, text: str) -> int:
    if not re.fullmatch(r"-?\d{1,9}", text):
        raise InputError(f"{option.flag} must be a whole number, not {text}")
    return int(text)
