"""Turns a plan into llama-server's command. The dry run and the launch are built alike, so that
what is measured is what runs."""

import re
from collections.abc import Mapping

from discover.backends import is_host_buffer
from discover.interpret.launch import cpu_launch_spec, launch_spec, select_devices
from discover.planning import arguments as flags
from discover.planning.arguments import ServerArgs
from discover.planning.layout import Pieces
from discover.planning.measurement import Plan
from discover.planning.request import Request
from discover.planning.search import Cards, draft_devices, projector_devices
from discover.records.errors import InputError
from discover.records.launch import LaunchSpec
from discover.records.report import Report

_ALL_LAYERS = 999
# With attention sinks or recurrent layers on the host, a host layer's attention may run on a card.
# `auto` takes that for a lack of support and gives up flash attention, which costs gigabytes.
_UPSETS_FLASH_ATTENTION = re.compile(r"attn_sinks|\.ssm_|\.shortconv\.")


def command_for(request: Request, report: Report, pieces: Pieces, plan: Plan) -> LaunchSpec:
    """With every argument of the request. Its `names` begin with the plan's cards."""
    companions = request.companions
    drafting = draft_devices(request, report, plan.cards) if companions.draft else ()
    projecting = projector_devices(request, report, plan.cards) if companions.projector else ()
    devices = {device.id: device for device in (*plan.cards, *drafting, *projecting)}
    spec = launch_spec(report, devices.values()) if devices else cpu_launch_spec(report)
    names = dict(zip(devices, spec.names, strict=True))  # a mask numbers the cards anew

    def listed(cards: Cards) -> str:
        return ",".join(names[device.id] for device in cards) or "none"

    argv = [*report.command, flags.DEVICE.flag, listed(plan.cards)]
    argv += [flags.MODEL.flag, request.model.path]
    argv += [flags.CTX_SIZE.flag, str(plan.ctx_size), flags.PARALLEL.flag, str(request.parallel)]
    argv += _placing(request, pieces, plan, spec.names)
    variables = {n: v for n, v in request.args.variables.items() if flags.bears_on_memory(n)}
    if companions.draft:
        argv += [flags.DRAFT_DEVICE.flag, listed(drafting)]
    if projecting:  # older builds have only the variable, and without it take the first GPU
        variables[flags.PROJECTOR_DEVICE.variables[0]] = listed(projecting)
    elif companions.projector:
        argv += [flags.PROJECTOR_OFFLOAD.negations[-1]]
    args = request.args
    if request.placement.mode == "none":  # the plan has already picked out the main GPU
        args = args.without(flags.MAIN_GPU)
    argv += _renamed(args, report, {d.id: names[d.id] for d in plan.cards}).words

    # Whatever the request has dropped or replaced must not reach the child by inheritance.
    dropped = [
        name
        for name in request.environment
        if name not in request.args.variables
        and (flags.is_unwanted(name) or flags.bears_on_memory(name))
    ]
    env = variables | {name: value for name, value in spec.env.items() if name not in dropped}
    env = {name: value for name, value in env.items() if name not in spec.unset}
    unset = [name for name in dict.fromkeys([*spec.unset, *dropped]) if name not in env]
    return LaunchSpec(argv=argv, env=env, unset=unset, names=spec.names)


def layer_counts(pieces: Pieces, plan: Plan) -> list[int]:
    """For each card, counting the output layer. As shares, these cut exactly where we did."""
    return [len(pieces.layers_in(*run)) for run in plan.layout.runs]


def _placing(request: Request, pieces: Pieces, plan: Plan, names: list[str]) -> list[str]:
    own, layout, counts = request.placement, plan.layout, layer_counts(pieces, plan)
    words = []
    if own.gpu_layers is None:
        layers = sum(counts) if layout.cuts[0] else max(_ALL_LAYERS, sum(counts))
        words += [flags.GPU_LAYERS.flag, str(layers)]
    if len(counts) > 1 and not own.split and any(counts):
        words += [flags.TENSOR_SPLIT.flag, ",".join(map(str, counts))]
    if layout.experts_from:
        words += _placing_experts(pieces, plan, names)
    is_parted = plan.cards and layout.cuts[0] and own.gpu_layers is None
    is_at_risk = is_parted and any(map(_UPSETS_FLASH_ATTENTION.search, request.model.tensors))
    if is_at_risk and not request.args.has(flags.FLASH_ATTENTION):
        words += [flags.FLASH_ATTENTION.flag, "on"]
    return words


def _placing_experts(pieces: Pieces, plan: Plan, names: list[str]) -> list[str]:
    """Whole layers' experts by number, and by pattern those that a cut parts from their layer."""
    layout = plan.layout
    kept = [at for at in pieces.experts if at >= layout.experts_from]
    if not kept:
        return [flags.CPU_MOE.flag]
    first_kept = pieces.row[kept[0]].layer
    moves = [(range(pieces.starts[first_kept], kept[0]), "CPU")]
    for (start, stop), name in zip(layout.runs, names, strict=False):
        next_layer = pieces.starts[pieces.layers_in(start, stop).start]
        moves.append((range(max(start, layout.experts_from), min(stop, next_layer)), name))
    patterns = []
    for places, target in moves:
        if moved := [piece for at in places if (piece := pieces.row[at]).expert]:
            tensors = "|".join(str(piece.expert) for piece in moved)
            patterns.append(rf"blk\.{moved[0].layer}\.({tensors})={target}")
    words = [flags.N_CPU_MOE.flag, str(first_kept)] if first_kept else []
    return words + ([flags.OVERRIDE_TENSOR.flag, ",".join(patterns)] if patterns else [])


def _renamed(args: ServerArgs, report: Report, names: Mapping[str, str]) -> ServerArgs:
    """The caller's patterns name devices as the scan does, and the child may not."""

    def rename(item: str) -> str:
        pattern, _, target = item.partition("=")
        if is_host_buffer(target):
            return item
        (device,) = select_devices(report, target)
        if device.id not in names:
            raise InputError(f"--override-tensor names {target}, which is not among the devices")
        return f"{pattern}={names[device.id]}"

    return args.mapped(flags.OVERRIDE_TENSOR, lambda value: ",".join(map(rename, value.split(","))))
