"""The geometry of the report's charts. templates/charts.html draws it as SVG, which costs milliseconds."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

LEFT, RIGHT, TOP, BOTTOM = 50, 348, 14, 196  # The plotting area, in a picture of 360 by 236.
_MOST_DOTS = 30
_INK = np.array([29, 78, 158])

Values = Sequence[float | None] | np.ndarray


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    whole: bool = False
    names: tuple[str, ...] = ()  # For each whole number from 0, such as its date.

    @classmethod
    def around(cls, label: str, values: Values) -> "Axis":
        """An axis that reaches a little past the finite values."""
        known = [value for value in values if value is not None and math.isfinite(value)] or [0.0]
        low, high = min(known), max(known)
        margin = max((high - low) * 0.06, abs(high) * 1e-3) if high > low else abs(high) * 0.1 or 1.0
        return cls(label, low - margin, high + margin)

    def fraction(self, values: Values) -> np.ndarray:
        return (np.array(values, np.float64) - self.low) / (self.high - self.low)  # None becomes NaN.

    def ticks(self) -> list[float]:
        """At most eight round numbers."""
        rough = (self.high - self.low) / 7
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999), self.whole)
        return [n * step for n in range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)]


@dataclass
class Chart:
    title: str
    x: Axis
    y: Axis
    paths: list[tuple[str, str]] = field(default_factory=list)  # A CSS class, and SVG path data.
    legend: dict[str, str] = field(default_factory=dict)  # By CSS class.

    def line(self, style: str, xs: Values, ys: Values, name: str = "") -> None:
        """Draw a line, with gaps at missing values. Isolated points get dots, and so do all of a short line's."""
        points = self._points(xs, ys)
        before, after = [None, *points[:-1]], [*points[1:], None]
        rows = [(last, point, following) for last, point, following in zip(before, points, after, strict=True) if point]
        # Points that fall on one spot are written once, so a page's size does not follow the data's.
        self._add(style, "".join(f"{'L' if last else 'M'}{point}" for last, point, _ in rows if point != last), name)
        dots = [point for last, point, following in rows if len(points) <= _MOST_DOTS or not (last or following)]
        self._add(f"{style} dots", "".join(f"M{point}h0" for point in dots))

    def band(self, xs: np.ndarray, lows: np.ndarray, highs: np.ndarray, name: str) -> None:
        outline = list(filter(None, self._points(np.append(xs, xs[::-1]), np.append(lows, highs[::-1]))))
        self._add("band", f"M{'L'.join(outline)}z" if outline else "", name)

    def rule(self, xs: Values, ys: Values, name: str = "") -> None:
        self._add("rule", "M" + "L".join(self._points(xs, ys)), name)

    def mark(self, x: float, y: float, name: str) -> None:
        self._add("mark", f"M{self._points([x], [y])[0]}h0", name)

    def bars(self, edges: np.ndarray, heights: np.ndarray) -> None:
        corners = zip(self._points(edges[:-1], heights), self._points(edges[1:], heights), strict=True)
        self._add("bars", "".join(f"M{left.split()[0]} {BOTTOM}L{left}L{right}V{BOTTOM}z" for left, right in corners))

    def x_ticks(self) -> list[tuple[float, str]]:
        return _placed(self.x, LEFT, RIGHT)

    def y_ticks(self) -> list[tuple[float, str]]:
        return _placed(self.y, BOTTOM, TOP)

    def _add(self, style: str, path: str, name: str = "") -> None:
        if path:
            self.paths.append((style, path))
        if path and name:
            self.legend[style] = name

    def _points(self, xs: Values, ys: Values) -> list[str]:
        """Each point as SVG coordinates, rounded to half a pixel. Empty where a value is missing."""
        across, up = LEFT + self.x.fraction(xs) * (RIGHT - LEFT), BOTTOM + self.y.fraction(ys) * (TOP - BOTTOM)
        pairs = (np.round(np.stack([across, up], axis=1) * 2) / 2).tolist()
        return [f"{x:g} {y:g}" if math.isfinite(x + y) else "" for x, y in pairs]


def histogram(title: str, x_label: str, y_label: str, edges: np.ndarray, counts: np.ndarray) -> Chart:
    chart = Chart(title, Axis(x_label, edges[0], edges[-1]), Axis(y_label, 0, max(counts.max(), 1) * 1.05, whole=True))
    chart.bars(edges, counts)
    return chart


def heatmap(fractions: np.ndarray) -> str:
    """A PNG as a data URI, with a pixel per cell: 512 by 512 rectangles would stall a browser."""
    image = Image.fromarray(np.round(np.sqrt(fractions) * 255).astype(np.uint8))  # The root shows rare mistakes.
    image.putpalette(np.linspace([255] * 3, _INK, 256).astype(np.uint8).tobytes())
    image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _placed(axis: Axis, start: float, end: float) -> list[tuple[float, str]]:
    ticks: list[Any] = axis.ticks()
    if axis.names:  # Only three have room.
        ticks = sorted({round(share * (len(axis.names) - 1)) for share in (0.1, 0.5, 0.9)})
    places = np.round(start + axis.fraction(ticks) * (end - start), 1).tolist()
    return [
        (place, axis.names[tick] if axis.names else _short(tick)) for place, tick in zip(places, ticks, strict=True)
    ]


def _short(tick: float) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if 10 * scale <= abs(tick) < 1e13:
            return f"{tick / scale:.5g}{suffix}"
    return f"{tick:.5g}"
