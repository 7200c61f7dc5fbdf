"""What a person sees. All outside text goes through `_text`, so none of it is markup."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich import get_console
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from discover.records.text import GIB, gib, path_parts, printable

if TYPE_CHECKING:
    from discover.cluster import NodeReport
    from discover.records.loading import Fit
    from discover.records.report import Device, Report
    from discover.records.sample import Sample

_BAR_WIDTH = 8
_ROOM_FOR_BARS = 72  # columns


def show(view: RenderableType) -> None:
    console = get_console()
    with console.capture() as captured:
        console.print(view)
    lines = "\n".join(line.rstrip() for line in captured.get().splitlines())
    print(lines.encode(console.encoding, "replace").decode(console.encoding))


def report_view(report: Report) -> Group:
    parts: list[RenderableType] = [
        _devices(report) if report.devices else _text("No usable GPU was found.", "bold")
    ]
    if compiled_late := [device.name for device in report.devices if device.kernels == "jit"]:
        note = f"JIT: the driver compiles kernels for {', '.join(compiled_late)}"
        parts += ["", _text(f"{note}, so the first load is slow.", "dim")]
    for rejected in report.rejected:
        heading = Text.assemble(("Not used", "bold yellow"), (f"  {rejected.code}", "dim"))
        parts += _explanation(heading, rejected.message, rejected.fix)
    for problem in report.problems:
        heading = Text.assemble(("Problem", "bold red"), (f"  {problem.code}", "dim"))
        parts += _explanation(heading, problem.message, problem.fix)
    return Group(*parts)


def cluster_view(nodes: Sequence[NodeReport]) -> Group:
    parts: list[RenderableType] = []
    for node in nodes:
        heading = _text(f"{node.hostname}  {node.address}  node {node.node_id[:8]}", "bold blue")
        parts += ["", heading, report_view(node.report)]
    return Group(*parts[1:])


def samples_view(samples: Sequence[Sample]) -> RenderableType:
    if not samples:
        return _text("No NVIDIA or AMD card is giving readings.", "bold")
    table = _table("GPU", "Model", ">Used GiB", "", ">Load", ">Temp", ">Power")
    for each in samples:
        used, total = (mib and mib << 20 for mib in (each.vram_used_mb, each.vram_total_mb))
        table.add_row(
            str(each.gpu_device),
            _text(each.description or each.device_id),
            _share(used, total),
            _bar(used, total, "yellow"),
            _figure(each.gpu_utilization_pct, "%"),
            _figure(each.gpu_temp_c, " °C"),
            _figure(each.power_watts, " W"),
        )
    return table


def fit_view(fit: Fit) -> Group:
    table = _table(
        "GiB", ">Weights", ">Context", ">Compute", ">Driver", ">Reserve", ">Needed", ">Free"
    )
    for each in fit.devices:
        needed = None if each.weight_bytes is None else each.needed_bytes
        sizes = (each.weight_bytes, each.context_bytes, each.compute_bytes, each.overhead_bytes)
        cells = [
            "?" if size is None else f"{size / GIB:.2f}"
            for size in (*sizes, each.reserve_bytes, needed, each.free_bytes)
        ]
        table.add_row(_text(each.name, "bold"), *cells)
    host = (
        [_text(f"The host holds another {gib(fit.host_bytes)}.", "dim")] if fit.host_bytes else []
    )
    return Group(table, *host, "", _text(fit.message, "green" if fit.fits else "red"))


def _devices(report: Report) -> Table:
    has_variants = any(device.lib_dirs for device in report.devices)
    table = _table("Device", "Model", "Compute", ">Free GiB", "", *["Variant"] * has_variants)
    for device in report.devices:
        table.add_row(
            _text(device.name, "bold"),
            _text(device.description),
            _text(" ".join(_compute(device)) or "-"),
            _share(device.free_bytes, device.total_bytes),
            _bar(device.free_bytes, device.total_bytes, "green"),
            *[_text(_variant(device), "dim")] * has_variants,
        )
    return table


def _compute(device: Device) -> Iterator[str]:
    if target := device.compute_capability or device.gfx_target:
        yield str(target)
    if device.kernels == "jit":
        yield "JIT"
    if device.integrated:
        yield "UMA"


def _variant(device: Device) -> str:
    if device.backend_path:
        return path_parts(device.backend_path)[-2:][0]
    return "built in"


def _table(*headings: str) -> Table:
    """A heading that starts with > is aligned right. Only Model wraps when space is short."""
    gap = 2 if get_console().width >= _ROOM_FOR_BARS else 1
    table = Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="dim")
    for heading in headings:
        table.add_column(
            heading.lstrip(">"),
            justify="right" if heading.startswith(">") else "left",
            overflow="fold",
            no_wrap=heading != "Model",
        )
    return table


def _explanation(heading: Text, message: str, fix: str) -> list[RenderableType]:
    body = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    body.add_column(overflow="fold")
    body.add_row(_text(message))
    body.add_row(Text.assemble(("Fix: ", "green"), _text(fix)))
    return ["", heading, body]


def _share(part: int | None, total: int | None) -> str:
    return " / ".join("?" if size is None else f"{size / GIB:.1f}" for size in (part, total))


def _bar(part: int | None, total: int | None, colour: str) -> Text:
    console = get_console()
    if part is None or not total or console.width < _ROOM_FOR_BARS:
        return Text()
    full, empty = "█░" if console.encoding.startswith("utf") else "#."
    filled = min(round(_BAR_WIDTH * part / total), _BAR_WIDTH)
    return Text.assemble((full * filled, colour), (empty * (_BAR_WIDTH - filled), "dim"))


def _figure(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{value:.0f}{unit}"


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
