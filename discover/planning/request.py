"""A load as the caller asked for it, checked before anything is scanned or run."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from discover.gather.options import AnyPath
from discover.interpret.launch import DeviceChoice
from discover.planning import arguments as flags
from discover.planning.arguments import ServerArgs
from discover.planning.companions import Companions, read_companions
from discover.planning.model import NEEDS_A_FILE, Model, read_model
from discover.planning.placement import Placement
from discover.records.errors import InputError
from discover.records.report import Device
from discover.records.text import MIB

DEFAULT_RESERVE = 512 * MIB
CPU = "cpu"
MAX_CTX = (1 << 31) - 1

_CTX_PER_SLOT = 4096
_AUTO_SLOTS = 4  # what the server takes for `--parallel -1`, with one cache between them
_CTX_PADDING = 256


@dataclass(frozen=True)
class Request:
    model: Model
    ctx_size: int | None  # None asks for the largest that fits
    parallel: int
    devices: tuple[str, ...] | None  # names or ids; None leaves them to the plan; () is the CPU
    offload: bool
    paging: bool
    reserve_bytes: int
    args: ServerArgs = field(repr=False)  # less what the fields above stand for
    placement: Placement
    companions: Companions
    environment: Mapping[str, str] = field(repr=False)

    @classmethod
    def create(
        cls,
        model: AnyPath,
        *,
        ctx_size: int | str | None = None,
        parallel: int | None = None,
        devices: DeviceChoice | None = None,
        offload: bool = False,
        paging: bool = False,
        args: Sequence[str] = (),
        reserve_bytes: int = DEFAULT_RESERVE,
        env: Mapping[str, str] | None = None,
    ) -> "Request":
        """Reads every file's header. Sizes in `args` win, as they would for the server."""
        environment = dict(os.environ if env is None else env)
        given = _own_arguments(args, environment)
        _check_reserve(reserve_bytes)
        header = read_model(model)
        if not (slots := _slots(given, parallel)):
            slots, given = _AUTO_SLOTS, given.without(flags.UNIFIED).plus(flags.UNIFIED)
        if given.given(flags.GPU_LAYERS) == "auto":  # the server's way to ask for an offload
            offload, given = True, given.without(flags.GPU_LAYERS)
        ctx = _context(given, ctx_size, slots, header.trained_ctx)
        given = given.without(flags.CTX_SIZE, flags.PARALLEL, flags.FIT, flags.HF_TOKEN)
        companions, given = read_companions(given)
        return cls(
            model=header,
            ctx_size=ctx,
            parallel=slots,
            devices=_device_keys(devices),
            offload=bool(offload),
            paging=bool(paging),
            reserve_bytes=reserve_bytes,
            args=given,
            placement=Placement.read(given),
            companions=companions,
            environment=environment,
        )

    @property
    def needs_gpu(self) -> bool:
        return not self.offload and self.devices != ()

    @cached_property
    def streams(self) -> int:
        """How many equal parts the context is cut into."""
        return 1 if self.args.is_on(flags.UNIFIED) else self.parallel

    @property
    def ctx_step(self) -> int:
        return _CTX_PADDING * self.streams

    @property
    def ctx_limit(self) -> int:
        """The most context that can be of use: the server caps each slot at the trained one."""
        trained = (self.model.trained_ctx or 0) * self.parallel
        return min(trained or self.ctx_size or self.default_ctx, MAX_CTX)

    @property
    def default_ctx(self) -> int:
        return _CTX_PER_SLOT * self.parallel

    def cells(self, ctx_size: int) -> int:
        """The tokens that each stream has room for."""
        return -(-ctx_size // self.ctx_step) * _CTX_PADDING

    @cached_property
    def maps_weights(self) -> bool:
        """Whether the weights that stay on the host are pages of the file."""
        if mode := self.args.value(flags.LOAD_MODE):
            return mode in ("auto", "mmap")
        copied = self.args.is_on(flags.MLOCK) or self.args.is_on(flags.DIRECT_IO)
        return self.args.is_on(flags.MMAP, default=True) and not copied


def check_options(
    *,
    ctx_size: int | str | None,
    parallel: int | None,
    devices: DeviceChoice | None,
    args: Sequence[str],
    reserve_bytes: int,
) -> None:
    """Raises for what would be wrong on any machine. It reads no file."""
    given = _own_arguments(args, {})
    _context(given, ctx_size, _slots(given, parallel) or _AUTO_SLOTS, None)
    _check_reserve(reserve_bytes)
    _device_keys(devices)


def _own_arguments(words: Sequence[str], environment: Mapping[str, str]) -> ServerArgs:
    args = ServerArgs.parse(words, environment)
    for option in (flags.REMOTE_MODEL, flags.REMOTE_COMPANION, flags.REMOTE_PRESET):
        if args.has(option):
            names = [words[0] for _, words in args.each(option)]
            names += [name for name in option.variables if name in args.variables]
            raise InputError(f"{names[0]} cannot be used: {NEEDS_A_FILE}")
    ours = {flags.DEVICE: "the device", flags.MODEL: "the model", flags.ROUTER: "one model"}
    for option, (flag, *_) in args.each(*ours):
        raise InputError(f"{flag} cannot be a server argument: give {ours[option]} before the --")
    return args


def _check_reserve(size: object) -> None:
    if not isinstance(size, int) or size < 0:
        raise InputError(f"the reserve must be a number of bytes, not {size!r}")


def _slots(args: ServerArgs, given: int | None) -> int | None:
    """None leaves the number to the server."""
    wanted = args.given(flags.PARALLEL) or (1 if given is None else given)
    return None if str(wanted) == "-1" else _count("--parallel", wanted)


def _context(
    args: ServerArgs, given: int | str | None, slots: int, trained: int | None
) -> int | None:
    wanted = args.given(flags.CTX_SIZE) or given
    if args.given(flags.CTX_SIZE) == "0":  # llama.cpp's way to ask for the trained context
        wanted = trained
    if wanted is None:
        per_slot = args.value(flags.CTX_PER_SLOT) or _CTX_PER_SLOT
        wanted = _count(flags.CTX_PER_SLOT.flag, per_slot) * slots
    if str(wanted).lower() == "max":
        return None
    if thousands := re.fullmatch(r"(\d{1,12})[kK]", str(wanted)):
        wanted = int(thousands[1]) * 1024
    return _count("--ctx-size", wanted, ", a size such as 32k, or max")


def _count(name: str, value: object, others: str = "") -> int:
    if not re.fullmatch(r"\d{1,10}", str(value)) or not 0 < int(str(value)) <= MAX_CTX:
        raise InputError(f"{name} must be a positive whole number below 2^31{others}, not {value}")
    return int(str(value))


def _device_keys(devices: DeviceChoice | None) -> tuple[str, ...] | None:
    if devices is None:
        return None
    chosen = [devices] if isinstance(devices, Device | str) else list(devices)
    keys = tuple(each.id if isinstance(each, Device) else str(each) for each in chosen)
    if not keys:
        raise InputError("no device was named")
    if CPU not in (key.lower() for key in keys):
        return keys
    if len(keys) > 1:
        raise InputError("cpu cannot be named with other devices; to use both, ask for an offload")
    return ()
