"""A plan, as a person sees it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text

from discover.cli.shell import powershell_code, quote
from discover.cli.tables import GAP, Row, in_gib, node_heading, safe_text, show, table_of
from discover.records.fit import Fit, FitDevice
from discover.records.launch import LaunchSpec
from discover.records.text import gib

if TYPE_CHECKING:
    from discover.cluster import NodeFit


def show_fit(fit: Fit) -> None:
    show(fit_view(fit))
    if fit.launch:
        print(f"\n{command_line(fit.launch)}")  # not through rich, which would break it into lines


def show_nodes(nodes: Sequence[NodeFit]) -> None:
    """The ranking, why any node is out, and then the best node's plan in full."""
    parts = [table_of([_node_row(node) for node in nodes])]
    for problem in filter(None, (node.problem for node in nodes)):
        parts += [GAP, safe_text(f"{problem.message} {problem.fix}", "red")]
    show(Group(*parts))
    if (best := nodes[0]).fit:
        show(Group(GAP, node_heading(best)))
        show_fit(best.fit)


def fit_view(fit: Fit) -> Group:
    rows = [*map(_device_row, fit.devices), _host_row(fit)]
    return Group(table_of(rows), GAP, safe_text(fit.message, "green" if fit.fits else "red"))


def command_line(spec: LaunchSpec) -> str:
    """One line, led by `env`, so that it also works where no shell reads it."""
    if sys.platform == "win32":  # which has no `env`
        return f"{powershell_code(spec)}\nllama_server"
    unset = [word for name in spec.unset if name in os.environ for word in ("-u", name)]
    variables = [f"{name}={value}" for name, value in spec.env.items()]
    return " ".join(map(quote, ["env", *unset, *variables, *spec.argv]))


def _node_row(node: NodeFit) -> Row:
    if not (fit := node.fit):
        plan = "no usable GPU" if node.answered else "no answer"
    elif not fit.fits:
        plan = f"{gib(fit.shortfall_bytes)} short" if fit.shortfall_bytes else "does not fit"
    elif not fit.devices:
        plan = "on the CPU"
    else:
        cards = fit.devices[0].name if len(fit.devices) == 1 else f"{len(fit.devices)} GPUs"
        on_host = f", {gib(fit.offloaded_bytes)} on the host" if fit.offloaded_bytes else ""
        plan = f"on {cards}{on_host}"
    return {
        "Node": safe_text(node.node_id[:8], "bold"),
        "Host": safe_text(node.hostname),
        "Address": safe_text(node.address),
        "Plan": safe_text(plan, "green" if fit and fit.fits else "red"),
    }


def _device_row(device: FitDevice) -> Row:
    sizes = {
        "Weights": device.weight_bytes,
        "Context": device.context_bytes,
        "Compute": device.compute_bytes,
        "Driver": device.overhead_bytes,
        "Reserve": device.reserve_bytes,
        "Needed": device.needed_bytes,
        "Free": device.free_bytes,
    }
    return _row(device.name, sizes)


def _host_row(fit: Fit) -> Row:
    sizes = {
        "Weights": fit.host_weight_bytes,
        "Context": fit.host_context_bytes,
        "Compute": (fit.host_bytes or 0) - fit.host_weight_bytes - fit.host_context_bytes,
        "Driver": None,
        "Reserve": fit.reserve_bytes,
        "Needed": fit.host_needed_bytes,
        "Free": fit.host_free_bytes,
    }
    return _row("Host", sizes) | {"Driver": Text("-", justify="right")}


def _row(name: str, sizes: dict[str, int | None]) -> Row:
    cells = {heading: Text(in_gib(size, 2), justify="right") for heading, size in sizes.items()}
    return {"GiB": safe_text(name, "bold"), **cells}
