"""The docs' charts. They have no background, and only colours that show on light and dark pages."""

import math
from html import escape

from benchmarks.harness import judge

_WIDTH, _BARS_LEFT, _LONGEST_BAR, _ROW = 720, 170, 470, 28
_NOT_DRAWN = (judge.NGINX, judge.WITH_JWT)  # the table has them
_DASHES = ("none", "8 4", "2 4")
_TEXT, _OURS, _THEIRS = "#747d88", "#2f7ded", "#8c959f"


def draw(runs, caption):
    """A bar for each median, all to one scale, with a whisker from the slowest to the best run."""
    panels = {workload: _bars(runs, workload) for workload in ("first", "replay")}
    scale = _LONGEST_BAR / max(1, *(most for bars in panels.values() for *_, most in bars))
    shapes, spoken, y = [], [], 0
    for workload, bars in panels.items():
        title = f"{judge.WORKLOADS[workload].capitalize()} a second"
        shapes.append(f'<text y="{y + 18}" font-size="16" font-weight="600">{title}</text>')
        spoken.append(f"{title}: {', '.join(f'{name} {rate:,.0f}' for name, rate, *_ in bars)}.")
        for bar in bars:
            y += _ROW
            shapes += _row(y + 4, scale, *bar)
        y += _ROW + 18
    return _picture(shapes, spoken, y, caption)


def draw_overload(curves, caption):
    """For each contender, answered payments against the load that it was really offered."""
    left, right, top, bottom = 50, 560, 40, 280
    most = max(1, *(step["answered"] for steps in curves.values() for step in steps))
    unit = 10 ** math.floor(math.log10(most))
    unit *= 2 if most > 5 * unit else 1
    ticks = range(0, math.floor(most) + unit + 1, unit)

    def x_of(times):
        return left + (right - left) * math.log(max(times, 0.4) / 0.4, 11 / 0.4)

    def y_of(rate):
        return bottom - (bottom - top) * rate / ticks[-1]

    shapes = ['<text y="18" font-size="16" font-weight="600">Payments answered a second</text>']
    for rate in ticks:
        y = y_of(rate)
        shapes.append(f'<path d="M{left} {y:.1f}H{right}" stroke="{_THEIRS}" opacity="0.3"/>')
        shapes.append(f'<text x="{left - 8}" y="{y + 5:.1f}" text-anchor="end">{rate:,}</text>')
    for times in (0.5, 1, 2, 3, 5, 10):
        x = x_of(times)
        shapes.append(f'<text x="{x:.1f}" y="{bottom + 20}" text-anchor="middle">{times}x</text>')
    shapes.append(
        f'<text x="{(left + right) // 2}" y="{bottom + 42}" text-anchor="middle">'
        "Offered load, as a multiple of each contender's own capacity</text>"
    )
    spoken = []
    for number, (name, steps) in enumerate(curves.items()):
        colour, y = _OURS if name == judge.PROXY else _THEIRS, top + 24 * number
        paint = (
            f'fill="none" stroke="{colour}" stroke-width="2.5" stroke-dasharray="{_DASHES[number]}"'
        )
        points = " ".join(f"{x_of(s['reached']):.1f},{y_of(s['answered']):.1f}" for s in steps)
        shapes.append(f'<polyline points="{points}" {paint}/>')
        shapes.append(f'<path d="M{right + 6} {y}h22" {paint}/>')
        shapes.append(f'<text x="{right + 32}" y="{y + 4}" font-size="12">{escape(name)}</text>')
        rates = ", ".join(f"{s['answered']:,.0f} at {s['reached']:.1f}x" for s in steps)
        spoken.append(f"{name}: {rates}.")
    return _picture(shapes, spoken, bottom + 66, caption)


def _picture(shapes, spoken, y, caption):
    shapes.append(f'<text y="{y + 6}" font-size="12">{escape(caption)}</text>')
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{_WIDTH}" '
            f'height="{y + 14}" viewBox="0 0 {_WIDTH} {y + 14}" fill="{_TEXT}" font-size="14" '
            'font-family="system-ui, Helvetica, Arial, sans-serif">',
            f"<title>{escape(' '.join(spoken))}</title>",
            *shapes,
            "</svg>\n",
        ]
    )


def _bars(runs, workload):
    bars = []
    for name in dict.fromkeys(run["contender"] for run in runs):
        if name not in _NOT_DRAWN and (own := judge.select(runs, name, workload)):
            rates = [run["rate"] for run in own]
            bars.append((name, judge.median(own, "rate"), min(rates), max(rates)))
    return sorted(bars, key=lambda bar: -bar[1])


def _row(y, scale, name, rate, least, most):
    style = f' fill="{_OURS}" font-weight="600"' if name == judge.PROXY else ""
    paint = f'fill="{_OURS}"' if name == judge.PROXY else f'fill="{_THEIRS}" fill-opacity="0.5"'
    left, right = _BARS_LEFT + least * scale, _BARS_LEFT + most * scale
    return [
        f'<text x="{_BARS_LEFT - 10}" y="{y + 15}" text-anchor="end"{style}>{escape(name)}</text>',
        f'<rect x="{_BARS_LEFT}" y="{y}" width="{rate * scale:.1f}" height="20" rx="2" {paint}/>',
        f'<path d="M{left:.1f} {y + 6}v8m0-4H{right:.1f}m0-4v8" fill="none" stroke="{_TEXT}"/>',
        f'<text x="{right + 8:.1f}" y="{y + 15}"{style}>{rate:,.0f}</text>',
    ]
