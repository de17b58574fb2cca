"""Draws docs/speed.svg from the GPU table of docs/performance.md: `python chart.py`."""

from __future__ import annotations

from html import escape
from itertools import takewhile
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
HEADER = "| Job | Peer | Its time | gk, CUDA | Ratio | OpenCL / CUDA |"
ROW, TOP, LEFT, UNIT, WIDTH = 22, 46, 430, 150, 790  # pixels


def rows() -> list[tuple[str, str, float]]:
    """Each job, its peer, and gk's time over the peer's."""
    lines = (DOCS / "performance.md").read_text(encoding="utf-8").splitlines()
    table = takewhile(bool, lines[lines.index(HEADER) + 2 :])
    cells = [line.replace("`", "").strip("| ").split(" | ") for line in table]
    return [(job, peer, float(ratio)) for job, peer, _, _, ratio, *_ in cells]


def chart() -> str:
    jobs = rows()
    bottom = TOP + ROW * len(jobs)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 10}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="12" y="22" font-weight="bold">'
        "gk's time over its peer's, through CUDA. Shorter is faster.</text>",
        f'<text x="{LEFT + UNIT}" y="{TOP - 8}" text-anchor="middle" fill="#59636e">equal</text>',
    ]
    for k, (job, peer, ratio) in enumerate(jobs):
        y = TOP + ROW * k
        parts += [
            f'<text x="12" y="{y + 14}">{escape(job)}</text>',
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end" fill="#59636e">'
            f"{escape(peer)}</text>",
            f'<rect x="{LEFT}" y="{y + 2}" width="{ratio * UNIT:.0f}" height="16" fill="#2f6fb7"/>',
            f'<text x="{LEFT + max(ratio, 1) * UNIT + 6:.0f}" y="{y + 14}">{ratio:.2f}</text>',
        ]
    parts.append(f'<path d="M{LEFT + UNIT} {TOP - 3}V{bottom}" stroke="#1f2328"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(), encoding="utf-8")
