"""Draw docs/scan.svg: the real table, for the recording that the README replays."""

from pathlib import Path

import rich

import discover
from discover.cli.tables import report_view

ROOT = Path(__file__).resolve().parent.parent

rich.reconfigure(width=80, record=True)
console = rich.get_console()
console.print(report_view(discover.replay(ROOT / "fixtures/recordings/workstation.json")))
svg = console.export_svg(title="llama-discover (simulated driver)", unique_id="scan")
# Without the web fonts, viewing the picture fetches nothing.
start, end = svg.index("@font-face"), svg.index(".scan-matrix")
svg = svg[:start] + svg[end:]
(ROOT / "docs/scan.svg").write_text(svg.replace("<text ", '<text xml:space="preserve" '))
