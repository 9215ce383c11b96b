"""The drain rates as an SVG bar chart."""

from html import escape

from benchmarks.plan import TARGETS
from benchmarks.report import Results, rounded

WIDTH, LEFT, LONGEST, ROW = 800, 300, 410, 26
GROUPS = {
    "SQLite": ["sqlite.drain.floor", "sqlite.drain.huey"],
    "PostgreSQL": ["postgres.drain.floor", "postgres.drain.pgmq", "postgres.drain.pgqueuer"],
    "Redis Streams": ["source.redis"],
    "RabbitMQ": ["source.rabbitmq"],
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
LABELS = {"Floor": "hand-written floor"}


def draw(results: Results) -> str:
    groups = {
        group: {
            case: results.median(case)
            for name in names
            for case in (TARGETS[name].case, TARGETS[name].against)
            if case not in results.problems
        }
        for group, names in GROUPS.items()
    }
    most = max((rate for rates in groups.values() for rate in rates.values()), default=1)
    shapes = [
        _text(20, 30, TITLE, "bold"),
        _text(20, 50, "One worker, batches of 500, a handler that only counts", "note"),
    ]
    y = 58
    for group, rates in groups.items():
        y += 14
        shapes.append(_text(20, y + 14, group, "bold"))
        for case, rate in rates.items():
            system = case.title.partition(",")[0]
            kind = "peer" if case.is_peer else "floor" if system == "Floor" else "ours"
            label = (
                "Thresher, via SQLite" if case.module == "sources" else LABELS.get(system, system)
            )
            length = max(1, LONGEST * rate / most)
            shapes += [
                _text(LEFT - 10, y + 14, label, anchor="end"),
                f'<rect class="{kind}" x="{LEFT}" y="{y}" width="{length:.1f}" height="18"/>',
                _text(LEFT + length + 8, y + 14, rounded(rate), "bold" if kind == "ours" else ""),
            ]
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


def _text(x: float, y: float, text: str, style: str = "", anchor: str = "start") -> str:
    return f'<text class="{style}" x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
