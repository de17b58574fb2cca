"""Draws docs/speed.svg from the GPU tables of docs/performance.md: `python chart.py`."""

from __future__ import annotations

from html import escape
from itertools import takewhile
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
HEADER = "| Job | Peer | Its time | gk, CUDA | Ratio |"
ROW, TOP, UNIT, WIDTH = 17, 64, 56, 1180  # pixels
LONGEST = 4  # the ratio that a column has room for

Row = tuple[str, str, float]  # a job, its peer, and gk's time over the peer's


def tables() -> list[list[Row]]:
    """The basic kernels' table, and the two of everyday kernels."""
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    lines = page.partition("### Launches")[0].replace("`", "").splitlines()
    starts = [k + 2 for k, line in enumerate(lines) if line.startswith(HEADER)]
    cells = [[line.strip("| ").split(" | ") for line in takewhile(bool, lines[k:])] for k in starts]
    return [[(row[0], row[1], float(row[4])) for row in table] for table in cells]


def panel(title: str, rows: list[Row], left: int, right: int, top: int) -> list[str]:
    """A title, and under it a labelled bar for each row, the quickest first."""
    zero = right - LONGEST * UNIT - 20
    parts = [
        f'<text x="{left}" y="{top - 6}" font-weight="bold">{title}</text>',
        f'<text x="{zero + UNIT}" y="{top - 6}" text-anchor="middle" fill="#59636e">equal</text>',
    ]
    for k, (job, peer, ratio) in enumerate(sorted(rows, key=lambda row: row[2])):
        y = top + ROW * k
        parts += [
            f'<text x="{left}" y="{y + 12}">{escape(job)}</text>',
            f'<text x="{zero - 8}" y="{y + 12}" text-anchor="end" fill="#59636e">'
            f"{escape(peer)}</text>",
            f'<rect x="{zero}" y="{y + 2}" width="{ratio * UNIT:.0f}" height="12" fill="#2f6fb7"/>',
            f'<text x="{zero + max(ratio, 1) * UNIT + 6:.0f}" y="{y + 12}">{ratio:.2f}</text>',
        ]
    return [*parts, f'<path d="M{zero + UNIT} {top}v{ROW * len(rows)}" stroke="#1f2328"/>']


def chart() -> str:
    basic, everyday, further = tables()
    second, middle = TOP + ROW * (len(basic) + 2), WIDTH * 11 // 20
    bottom = max(second + ROW * len(everyday), TOP + ROW * len(further))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 10}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="12" y="26" font-size="16" font-weight="bold">'
        "gk's time over its peer's, through CUDA. Shorter is faster.</text>",
        *panel("Basic kernels", basic, 12, middle, TOP),
        *panel("Everyday kernels", everyday, 12, middle, second),
        *panel("More everyday kernels", further, middle + 12, WIDTH + 30, TOP),
    ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(), encoding="utf-8")
