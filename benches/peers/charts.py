"""Draws one SVG bar chart for each target in the results that cpu.py and gpu.py saved."""

import argparse
import json
import re
import statistics
from collections import defaultdict
from html import escape
from pathlib import Path

ROW, PLOT, MARGIN, LETTER = 18, 380, 12, 6.6
TOP = 58
AHEAD, BEHIND, INK, RULE = "#2b7bba", "#d9822b", "#24292f", "#57606a"

Bars = list[tuple[str, float]]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def chart(title: str, machine: str, bars: Bars) -> str:
    """Bars start at 0, and a line marks the peer's speed."""
    ratios = [ratio for _, ratio in bars]
    caption = f"{machine}. Geometric mean {statistics.geometric_mean(ratios):.2f}×"
    left = 2 * MARGIN + LETTER * max(len(name) for name, _ in bars)
    width = max(left + PLOT + 60, 2 * MARGIN + LETTER * max(1.2 * len(title), len(caption)))
    height, scale = TOP + ROW * len(bars) + 2 * MARGIN, PLOT / max(*ratios, 1)
    style = f'font-family="sans-serif" font-size="12" fill="{INK}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" {style}>',
        '<rect width="100%" height="100%" fill="white"/>',
        text(MARGIN, 22, title, 'font-size="14" font-weight="bold"'),
        text(MARGIN, 40, caption, f'fill="{RULE}"'),
    ]
    for row, (name, ratio) in enumerate(bars):
        y, colour = TOP + ROW * row, AHEAD if ratio >= 1 else BEHIND
        parts += [
            text(left - 8, y + 11, name, 'text-anchor="end"'),
            f'<rect x="{left:.0f}" y="{y}" width="{ratio * scale:.1f}" height="14" fill="{colour}"/>',
            text(left + max(ratio, 1) * scale + 5, y + 11, f"{ratio:.2f}×"),
        ]
    parts += [
        f'<path d="M{left + scale:.1f} {TOP - 4}v{ROW * len(bars) + 4}" stroke="{INK}"/>',
        text(left + scale, height - 10, "1×", f'text-anchor="middle" fill="{RULE}"'),
    ]
    return "\n".join([*parts, "</svg>\n"])


def without_common_words(bars: Bars) -> Bars:
    """Drops the leading words that every name has, since the title says them."""
    names = [name.split() for name, _ in bars]
    while all(len(name) > 1 and name[0] == names[0][0] for name in names):
        names = [name[1:] for name in names]
    return [(" ".join(name), ratio) for name, (_, ratio) in zip(names, bars, strict=True)]


def main(options: argparse.Namespace) -> None:
    targets: dict[str, Bars] = defaultdict(list)
    for path in options.results:
        for result in map(json.loads, path.read_text().splitlines()):
            for target in result["targets"] if result["ratio"] else []:
                targets[target].append((result["case"], result["ratio"]))
    options.folder.mkdir(parents=True, exist_ok=True)
    for target, bars in targets.items():
        if len(bars) > 1 and any(words in target for words in options.only):
            path = options.folder / ("-".join(re.findall(r"[a-z0-9]+", target.lower())) + ".svg")
            title = target.replace(" / ", ": speed-up over ", 1)
            path.write_text(chart(title, options.machine, without_common_words(bars)), "utf-8")
            print(path)


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    add = arguments.add_argument
    add("results", nargs="+", type=Path, help="files written by --save")
    add("--machine", required=True, help="the hardware, for each chart's caption")
    add("--folder", type=Path, default=Path("docs/charts"))
    add("--only", nargs="+", default=[""], metavar="TEXT", help="targets whose name has one")
    main(arguments.parse_args())
