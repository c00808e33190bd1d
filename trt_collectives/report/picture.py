"""Draws a schedule as two lanes on an estimated time line."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from trt_collectives.schedule import Schedule

_WIDTH, _LEFT, _RIGHT, _LANE_HEIGHT = 960, 130, 30, 36
_LANE_TOPS = {"compute": 64, "communication": 112}
_COLOURS = {"compute": "#3b6ea5", "overlapped": "#2e8b6a", "blocking": "#c8602c"}
_CHARACTER_WIDTH = 7


@dataclass(frozen=True)
class Span:
    # A key of _COLOURS.
    role: str
    start: float
    end: float
    label: str = ""
    detail: str = ""


def time_line(schedule: Schedule) -> list[Span]:
    """One stream computes, and stalls at each wait until the single link has delivered."""
    events = sorted(
        (computed, serial, is_wait)
        for serial, c in enumerate(schedule.collectives)
        for computed, is_wait in ((c.issued_after, False), (c.awaited_after, True))
    )
    spans: list[Span] = []
    now = done = link_free = 0.0
    arrivals: dict[int, float] = {}
    for computed, serial, is_wait in [*events, (schedule.compute_seconds, -1, False)]:
        if computed > done:
            spans.append(Span("compute", now, now + computed - done))
            now, done = spans[-1].end, computed
        if is_wait:
            now = max(now, arrivals[serial])
        elif serial >= 0:
            c, start = schedule.collectives[serial], max(now, link_free)
            arrivals[serial] = link_free = start + c.link_seconds
            label = f"#{serial} {c.kind}"
            spans.append(
                Span("overlapped" if c.overlapped else "blocking", start, link_free, label, Path(c.source).name)
            )
    return spans


def draw(schedule: Schedule) -> str:
    spans = time_line(schedule)
    total = max((span.end for span in spans), default=0.0) or 1e-6
    scale = (_WIDTH - _LEFT - _RIGHT) / total
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} 220", width=str(_WIDTH))
    svg.attrib.update({"font-family": "sans-serif", "font-size": "12"})
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _add(
        svg, "text", "Estimated schedule: a cost model, not a measurement", x=16, y=24, font_size=15, font_weight="bold"
    )
    _add(svg, "text", schedule.summary(), x=16, y=44, fill="#555")
    for lane, top in _LANE_TOPS.items():
        _add(svg, "text", lane, x=16, y=top + 22)
        _add(svg, "rect", x=_LEFT, y=top, width=total * scale, height=_LANE_HEIGHT, fill="#f1f1f1")

    for span in spans:
        x, width = _LEFT + span.start * scale, max((span.end - span.start) * scale, 0.5)
        top = _LANE_TOPS["compute" if span.role == "compute" else "communication"]
        outline = "white" if width > 3 else "none"
        box = _add(svg, "rect", x=x, y=top, width=width, height=_LANE_HEIGHT, fill=_COLOURS[span.role], stroke=outline)
        _add(box, "title", f"{span.label or 'compute'} {span.detail} {_duration(span.end - span.start)}")
        fitting = [text for text in (span.label, span.label.partition(" ")[0]) if len(text) * _CHARACTER_WIDTH < width]
        if span.label and fitting:
            _add(svg, "text", fitting[0], x=x + width / 2, y=top + 22, fill="white", text_anchor="middle")

    for tick in range(5):
        x = _LEFT + tick * total * scale / 4
        _add(svg, "line", x1=x, x2=x, y1=150, y2=156, stroke="#555")
        _add(svg, "text", _duration(tick * total / 4), x=x, y=170, text_anchor="middle", fill="#555")
    for index, (role, colour) in enumerate(_COLOURS.items()):
        _add(svg, "rect", x=_LEFT + 120 * index, y=190, width=12, height=12, fill=colour)
        _add(svg, "text", role, x=_LEFT + 120 * index + 18, y=200)
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def _add(parent: ElementTree.Element, tag: str, text: str = "", **attributes: object) -> ElementTree.Element:
    values = {name.replace("_", "-"): f"{v:.1f}" if isinstance(v, float) else str(v) for name, v in attributes.items()}
    element = ElementTree.SubElement(parent, tag, values)
    # XML cannot hold control characters even escaped.
    element.text = "".join(filter(str.isprintable, text)) or None
    return element


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"
