#!/usr/bin/env python3
"""Rewrites the table in performance.md, and performance.svg, from the benchmark's output:

    cargo bench --bench peers --all-features -- --tsv | python3 docs/report.py
"""

import html
import math
import pathlib
import sys

DOCS = pathlib.Path(__file__).parent
BEGIN, END = "<!-- table -->", "<!-- end of table -->"
LABEL_WIDTH, BAR_WIDTH, LINE = 430, 440, 16
LOWEST, HIGHEST = 0.25, 64
MARKS = {"met": "", "tie": "*", "short": "**"}
COLOURS = {"met": "#2a7ab0", "tie": "#8a8a8a", "short": "#d9822b"}


def verdict(low, high, target):
    if target == "-" or float(low) >= float(target):
        return "met"
    return "short" if float(high) < float(target) else "tie"


def table(results):
    lines = ["| Row | Case | Ratio | Bounds | Target | Medians, with half their range |", "|---|---|--:|--:|--:|---|"]
    previous = None
    for row, case, ratio, target, low, high, unit, *raw in results:
        mark = MARKS[verdict(low, high, target)]
        shown = f"{mark}{float(ratio):.2f}{mark} | {float(low):.2f}–{float(high):.2f}"
        figures = "" if raw == previous else f"{unit}: {', '.join(raw)}"
        previous = raw
        lines.append(f"| `{row}` | {short(case)} | {shown} | {target} | {figures} |")
    return "\n".join(lines)


def short(case):
    name, peers = case.rsplit(" vs ", 1)
    peers = "the best of three peers" if peers.count("/") > 1 else peers.replace("/", " and ")
    return f"{name}, against {peers}"


def x_of(ratio):
    ratio = min(max(float(ratio), LOWEST), HIGHEST)
    return round(LABEL_WIDTH + BAR_WIDTH * math.log(ratio / LOWEST) / math.log(HIGHEST / LOWEST))


def chart(results):
    results = [result for result in results if result[3] != "-"]
    width, height = LABEL_WIDTH + BAR_WIDTH + 50, LINE * (len(results) + 3)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for tick in (0.5, 1, 2, 4, 8, 16, 32):
        parts.append(f'<path d="M{x_of(tick)} {LINE + 4}V{height - LINE}" stroke="#ddd"/>')
        parts.append(f'<text x="{x_of(tick)}" y="{LINE}" text-anchor="middle">{tick}×</text>')
    for index, (row, case, ratio, target, low, high, *_) in enumerate(results):
        y = LINE * (index + 2)
        left, right = sorted((x_of(1), x_of(ratio)))
        colour = COLOURS[verdict(low, high, target)]
        parts += [
            f'<text x="{LABEL_WIDTH - 6}" y="{y + 4}" text-anchor="end">{html.escape(f"{row}: {short(case)}")}</text>',
            f'<rect x="{left}" y="{y - 5}" width="{max(right - left, 1)}" height="10" fill="{colour}"/>',
            f'<path d="M{x_of(target)} {y - 7}v14" stroke="black"/>',
            f'<text x="{max(right, x_of(target)) + 5}" y="{y + 4}">{float(ratio):.2f}</text>',
        ]
    return "\n".join(parts + ["</svg>\n"])


results = [line.rstrip("\r\n").split("\t") for line in sys.stdin if line.strip()]
if not results or any(len(result) < 8 for result in results):
    sys.exit("report.py: expected the output of the benchmark's --tsv")
page = DOCS / "performance.md"
before, rest = page.read_text().split(BEGIN)
page.write_text(f"{before}{BEGIN}\n{table(results)}\n{END}{rest.split(END)[1]}")
(DOCS / "performance.svg").write_text(chart(results))
