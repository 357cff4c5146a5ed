#!/usr/bin/env python3
"""Rewrites the table in benchmarks.md, and quiet-client.svg, from the benchmark's output:

    cargo bench --bench peers --all-features -- --tsv | python3 docs/report.py
"""

import math
import pathlib
import sys

DOCS = pathlib.Path(__file__).parent
BEGIN, END = "<!-- table -->", "<!-- end of table -->"

# The chart's rows and cases, with their labels.
CHARTED = {
    ("beside-pipelining", "2 us, p90"): "4 clients that pipeline",
    ("beside-handshakes", "100, p90"): "100 TLS handshakes",
    ("beside-stream", "64 B rows, p90"): "a producer of a large reply",
    ("beside-tasks", "2000 of 5 us, p90"): "tasks from another thread",
}
COLOURS = {"netloop": "#2a7ab0", "tokio": "#9a9a9a"}
TICKS = {10: "10 µs", 100: "100 µs", 1000: "1 ms", 10_000: "10 ms", 100_000: "100 ms"}
LEFT, DECADE, TOP, ROW, BAR = 190, 95, 56, 40, 14


def mark(low, high, target):
    if target == "-" or float(low) >= float(target):
        return ""
    return "**" if float(high) < float(target) else "*"


def table(results):
    lines = ["| Row | Case | Ratio | Bounds | Target | Medians, with half their range |", "|---|---|--:|--:|--:|---|"]
    previous = None
    for row, case, ratio, target, low, high, unit, *raw in results:
        stress = mark(low, high, target)
        shown = f"{stress}{float(ratio):.2f}{stress} | {float(low):.2f}–{float(high):.2f}"
        figures = "" if raw == previous else f"{unit}: {', '.join(raw)}"
        previous = raw
        lines.append(f"| `{row}` | {describe(case)} | {shown} | {target} | {figures} |")
    return "\n".join(lines)


def describe(case):
    name, peers = case.rsplit(" vs ", 1)
    peers = "the best of three peers" if peers.count("/") > 1 else peers.replace("/", " and ")
    return f"{name}, against {peers}"


def x_of(micros):
    return round(LEFT + DECADE * math.log10(max(micros, 10) / 10))


def chart(results):
    figures = {(row, case.rsplit(" vs ", 1)[0]): raw for row, case, _, _, _, _, _, *raw in results}
    width, height = x_of(1_000_000), TOP + ROW * len(CHARTED)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        '<text x="8" y="18" font-weight="bold">A quiet client\'s latency at p90, on a logarithmic scale, beside…</text>',
    ]
    for micros, label in TICKS.items():
        parts.append(f'<path d="M{x_of(micros)} {TOP - 8}V{height - 4}" stroke="#ddd"/>')
        parts.append(f'<text x="{x_of(micros)}" y="{TOP - 14}" text-anchor="middle" fill="#666">{label}</text>')
    for index, (key, label) in enumerate(CHARTED.items()):
        top = TOP + ROW * index
        parts.append(f'<text x="{LEFT - 8}" y="{top + BAR + 4}" text-anchor="end">{label}</text>')
        for place, figure in enumerate(figures[key]):
            who, micros, _ = figure.split()
            y, end = top + BAR * place, x_of(float(micros))
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{end - LEFT}" height="{BAR - 1}" fill="{COLOURS[who]}"/>')
            parts.append(f'<text x="{end + 5}" y="{y + 11}">{who} {float(micros) / 1000:.3g} ms</text>')
    return "\n".join(parts + ["</svg>\n"])


results = [line.rstrip("\r\n").split("\t") for line in sys.stdin if line.strip()]
if not results or any(len(result) < 8 for result in results):
    sys.exit("report.py: expected the output of the benchmark's --tsv")
try:
    svg = chart(results)
except KeyError as case:
    sys.exit(f"report.py: expected a whole run, with all features, and {case} is missing")
page = DOCS / "benchmarks.md"
before, rest = page.read_text().split(BEGIN)
page.write_text(f"{before}{BEGIN}\n{table(results)}\n{END}{rest.split(END)[1]}")
(DOCS / "quiet-client.svg").write_text(svg)
