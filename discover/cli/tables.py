"""What a person sees. All outside text goes through `safe_text`, so none of it is markup."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from rich import get_console
from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.text import Text

from discover.records.text import GIB, MIB, path_parts, printable

if TYPE_CHECKING:
    from discover.cluster import NodeFit, NodeReport
    from discover.records.report import Device, Report
    from discover.records.sample import Sample

_BAR_WIDTH = 6
_GUTTER = "  "
_NARROWEST_MODEL = 12  # columns
GAP = Text()  # given a str, rich would first load its table of emoji
Row = dict[str, Text]  # cells by heading, each in one style


def show(view: RenderableType) -> None:
    console = get_console()
    with console.capture() as captured:
        console.print(view)
    lines = "\n".join(line.rstrip() for line in captured.get().splitlines())
    print(lines.encode(console.encoding, "replace").decode(console.encoding))


def report_view(report: Report) -> Group:
    rows = [_device_row(device) for device in report.devices]
    can_tell = report.llama_server or report.rejected or not report.problems
    nothing = "No usable GPU was found." if can_tell else "This log does not list its devices."
    parts = [table_of(rows) if rows else safe_text(nothing, "bold"), *_context(report)]
    if compiled_late := [device.name for device in report.devices if device.kernels == "jit"]:
        note = f"JIT: the driver compiles kernels for {', '.join(compiled_late)}"
        parts += [GAP, safe_text(f"{note}, so the first load is slow.", "dim")]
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
        parts += [GAP, node_heading(node), report_view(node.report)]
    return Group(*parts[1:])


def node_heading(node: NodeReport | NodeFit) -> Text:
    return safe_text(f"{node.hostname}  {node.address}  node {node.node_id[:8]}", "bold blue")


def samples_view(samples: Sequence[Sample]) -> RenderableType:
    if not samples:
        return safe_text("No GPU is giving readings.", "bold")
    failing = [each for each in samples if each.error]
    errors = (safe_text(f"{s.pci_id or s.device_id}: {s.error}", "red") for s in failing)
    return Group(table_of([_sample_row(each) for each in samples]), *errors)


def _device_row(device: Device) -> Row:
    row = {
        "Device": safe_text(device.name, "bold"),
        "Model": safe_text(device.description),
        "Card": card_tag(device.id, device.pci_id),
        "Compute": safe_text(" ".join(_compute(device))),
        "Free GiB": share(device.free_bytes, device.total_bytes),
        "": bar(device.free_bytes, device.total_bytes, "green"),
    }
    return row | {"Variant": safe_text(_variant(device) if device.lib_dirs else "", "dim")}


def card_tag(device_id: str, pci_id: str | None) -> Text:
    """What a card is called in every table, since each backend numbers cards in its own way."""
    if device_id.startswith("MIG-"):  # slices share an address
        return safe_text(device_id[:8], "dim")
    return safe_text((pci_id or "").removeprefix("0000:"), "dim")


def _context(report: Report) -> list[RenderableType]:
    lines = []
    if report.llama_server:
        lines.append(f"Server: {' '.join(report.command)}")
    if host := report.host:
        lines.append(
            f"Host: {in_gib(host.free_bytes, 1)} of {in_gib(host.total_bytes, 1)} GiB free"
        )
    return [GAP, *(safe_text(line, "dim") for line in lines)] if lines else []


def _sample_row(sample: Sample) -> Row:
    used, total = (mib and mib * MIB for mib in (sample.vram_used_mb, sample.vram_total_mb))
    return {
        "Model": safe_text(sample.description or sample.device_id),
        "Card": card_tag(sample.device_id, sample.pci_id),
        "Used GiB": share(used, total),
        "": bar(used, total, "yellow"),
        "Load": _figure(sample.gpu_utilization_pct, "%"),
        "Temp": _figure(sample.gpu_temp_c, " °C"),
        "Power": _figure(sample.power_watts, " W"),
    }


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


def table_of(rows: Sequence[Row]) -> RenderableType:
    """Laid out here because `watch` draws it each tick, and rich's own table is much slower.

    Only the model's name may wrap. Where that is not enough, each row becomes a list, since a cut
    figure would mislead.
    """
    console = get_console()
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    header = {h: Text(h, "dim", justify=rows[0][h].justify) for h in headings}
    widths = {h: max(row[h].cell_len for row in (header, *rows)) for h in headings}
    excess = sum(widths.values()) + len(_GUTTER) * (len(widths) - 1) - console.width
    if excess > 0 and widths.get("Model", 0) - excess < _NARROWEST_MODEL:
        return Group(*(line for row in rows for line in _as_list(row, headings)))
    if excess > 0:
        widths["Model"] -= excess

    lines = []
    for row in (header, *rows):
        wrapped = (
            row[h].wrap(console, width) if row[h].cell_len > width else [row[h]]
            for h, width in widths.items()
        )
        for cells in zip_longest(*wrapped, fillvalue=GAP):
            for cell, width in zip(cells, widths.values(), strict=True):
                text = cell.plain.rstrip()
                padding = " " * (width - cell_len(text))
                text = padding + text if cell.justify == "right" else text + padding
                lines.append(Segment(text + _GUTTER, console.get_style(cell.style or "none")))
            lines.append(Segment.line())
    return Segments(lines)


def _as_list(row: Row, headings: Sequence[str]) -> list[Text]:
    width = max(map(len, headings)) + 1
    return [
        *(Text.assemble((h.ljust(width), "dim"), row[h], overflow="fold") for h in headings),
        GAP,
    ]


def _explanation(heading: Text, message: str, fix: str) -> list[RenderableType]:
    body = Group(safe_text(message), Text.assemble(("Fix: ", "green"), safe_text(fix)))
    return [GAP, heading, Padding.indent(body, 2)]


def in_gib(size: int | None, decimals: int) -> str:
    return "?" if size is None else f"{size / GIB:.{decimals}f}"


def share(part: int | None, total: int | None) -> Text:
    is_known = part is not None or total is not None
    return Text(f"{in_gib(part, 1)} / {in_gib(total, 1)}" if is_known else "", justify="right")


def bar(part: int | None, total: int | None, colour: str) -> Text:
    if part is None or not total:
        return Text()
    full, empty = "█░" if get_console().encoding.startswith("utf") else "#."
    filled = min(round(_BAR_WIDTH * part / total), _BAR_WIDTH)
    return Text(full * filled + empty * (_BAR_WIDTH - filled), colour)


def _figure(value: float | None, unit: str) -> Text:
    return Text("-" if value is None else f"{value:.0f}{unit}", justify="right")


def safe_text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
