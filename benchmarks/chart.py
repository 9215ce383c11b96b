"""The page's comparisons as an SVG bar chart."""

import statistics
from html import escape

from benchmarks.page import COMPARISONS, Entry
from benchmarks.report import rounded
from benchmarks.results import Results

WIDTH, LEFT, LONGEST, ROW = 800, 330, 380, 24
PANELS = {
    "batches": "Batches of 500",
    "singles": "One message a call",
    "brokers": "From a broker",
}
# The chart has its own background, since a page's theme need not be the system's.
STYLE = """
text { font: 14px system-ui, sans-serif; fill: #1f2328 }
.page { fill: #fff } .bold { font-weight: 600 } .note { fill: #59636e }
.ours { fill: #0969da } .peer { fill: #8c959f } .floor { fill: none; stroke: #8c959f }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .note { fill: #9198a1 }
  .ours { fill: #4493f8 } .peer { fill: #656c76 }
}
"""
TITLE = "Messages handled a second"
NOTE = "One worker, and a handler that only counts. Each panel has its own scale."


def draw(results: Results) -> str:
    shapes = [_text(20, 30, TITLE, "bold"), _text(20, 50, NOTE, "note")]
    y = 58
    for section, heading in PANELS.items():
        rates = {
            entry: statistics.median(results.figures(entry.case))
            for entry in COMPARISONS[section]
            if results.has(entry.case)
        }
        shapes.append(_text(20, y + 28, heading, "bold"))
        y += 14 + ROW
        for entry, rate in rates.items():
            shapes += _bar(y, entry, rate, max(1, LONGEST * rate / max(rates.values())))
            y += ROW
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 12}" '
            f'viewBox="0 0 {WIDTH} {y + 12}" role="img">',
            f"<title>{TITLE}</title><style>{STYLE}</style>",
            '<rect class="page" width="100%" height="100%" rx="6"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _bar(y: float, entry: Entry, rate: float, length: float) -> list[str]:
    case = entry.case
    kind = "peer" if case.is_peer else "floor" if case.module.startswith("floors.") else "ours"
    return [
        _text(20, y + 14, entry.store, "note"),
        _text(LEFT - 10, y + 14, entry.system.replace("`", ""), anchor="end"),
        f'<rect class="{kind}" x="{LEFT}" y="{y}" width="{length:.1f}" height="18"/>',
        _text(LEFT + length + 8, y + 14, rounded(rate), "bold" if kind == "ours" else ""),
    ]


def _text(x: float, y: float, text: str, style: str = "", anchor: str = "start") -> str:
    return f'<text class="{style}" x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
