"""Writes a picture as SVG. It needs no other program, and holds no script, link or style sheet."""

from collections.abc import Iterator
from html import escape
from itertools import accumulate, pairwise
from unicodedata import east_asian_width

from graphjson._show.layers import Endpoint, Route, Spot, arrange
from graphjson._show.picture import COLOURS, RAGGED_COLOUR, Arrow, Box, Picture

_FONT_SIZE, _CHARACTER, _LINE, _PORT_ROW = 12, 7.3, 15, 20
_PADDING, _MARGIN, _COLUMN_GAP = 8, 16, 64
_ROW_GAP = 34
_BEND = _COLUMN_GAP * 0.6
_INK, _FAINT_INK = "#18181b", "#52525b"


def as_svg(picture: Picture) -> str:
    """Lays the picture out and draws it. Raises layers.TooLarge."""
    return _tall(picture) if picture.is_tall else _wide(picture)


def _tall(picture: Picture) -> str:
    """Uses the layout of a wide picture turned on its side, so a place's `height` and `y` are horizontal here."""
    incoming: dict[Box, list[Arrow]] = {box: [] for box in picture.boxes}
    for arrow in picture.arrows:
        incoming[arrow.head].append(arrow)
    places, routes = {}, []
    for box, arrows in incoming.items():
        labels = sum(2 * (_width([arrow.label]) + _PADDING) for arrow in arrows)
        places[box] = Spot(_port_y(box, -0.5), max(_width(box.lines) + 2 * _PADDING, labels))
    ordered = [arrow for arrows in incoming.values() for arrow in arrows]
    for box, arrows in incoming.items():
        for position, arrow in enumerate(arrows):
            tail, head = places[arrow.tail], places[box]
            routes.append([(tail, tail.height / 2), (head, head.height * (position + 0.5) / len(arrows))])
    rows, routes = arrange(list(places.values()), routes)
    heights = [max((place.width for place in row), default=0) for row in rows]
    tops = list(accumulate((height + _ROW_GAP for height in heights), initial=0.0))

    elements = []
    for arrow, route in zip(ordered, routes, strict=True):
        (first, at_first), (last, at_last) = route[0], route[-1]
        steps = [f"M{first.y + at_first:.0f} {tops[first.column] + first.width:.0f}"]
        for (tail, at_tail), (head, at_head) in pairwise(route):
            x, y = tail.y + at_tail, tops[tail.column + 1] - _ROW_GAP
            next_x, next_y, bend = head.y + at_head, tops[head.column], _ROW_GAP * 0.7
            steps.append(f"V{y:.0f}C{x:.0f} {y + bend:.0f} {next_x:.0f} {next_y - bend:.0f} {next_x:.0f} {next_y:.0f}")
        elements.append(_path("".join(steps), is_ragged=arrow.is_ragged))
        elements.append(_text(last.y + at_last + 6, tops[last.column] - 4, arrow.label, f'fill="{_FAINT_INK}"'))
    for box, place in places.items():
        elements += _box(box, Spot(place.height, place.width, y=tops[place.column]), place.y, [], [])
    right = max(place.y + place.height for row in rows for place in row)
    return _document(elements, right + 2 * _MARGIN, tops[-1] - _ROW_GAP + 2 * _MARGIN)


def _wide(picture: Picture) -> str:
    ports: dict[Box, tuple[list[str], list[str]]] = {box: ([], []) for box in picture.boxes}
    for arrow in picture.arrows:
        for side, box in enumerate((arrow.head, arrow.tail)):
            if box.kind == "node":
                ports[box][side].append(arrow.label)
    places = {box: _measured(box, *ports[box]) for box in picture.boxes}
    rows = {(box, side): iter(range(len(ports[box][side]))) for box in picture.boxes for side in (0, 1)}

    def end(box: Box, side: int) -> Endpoint:
        place = places[box]
        return place, _port_y(box, next(rows[box, side])) if box.kind == "node" else place.height / 2

    columns, routes = arrange(list(places.values()), [[end(a.tail, 1), end(a.head, 0)] for a in picture.arrows])
    widths = [max((place.width for place in column), default=0) for column in columns]
    for place in places.values():
        place.width = widths[place.column]
    lefts = list(accumulate((width + _COLUMN_GAP for width in widths), initial=0.0))
    bottom = max((place.y + place.height for column in columns for place in column), default=0)
    elements = [_arrow(arrow, route, lefts) for arrow, route in zip(picture.arrows, routes, strict=True)]
    for box, place in places.items():
        elements += _box(box, place, lefts[place.column], *ports[box])
    if any(arrow.is_ragged for arrow in picture.arrows):
        bottom += 2 * _LINE
        elements.append(_path(f"M0 {bottom - 4:.0f}h32", is_ragged=True))
        elements.append(_text(40, bottom, "ragged offsets", f'fill="{RAGGED_COLOUR}"'))
    return _document(elements, lefts[-1] - _COLUMN_GAP + 2 * _MARGIN, bottom + 2 * _MARGIN)


def _document(elements: list[str], width: float, height: float) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}"'
    markers = [
        f'<marker id="{name}" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" markerHeight="7" orient="auto">'
        f'<path d="M0 0L8 4L0 8z" fill="{colour}"/></marker>'
        for name, colour in (("port", _FAINT_INK), ("ragged", RAGGED_COLOUR))
    ]
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width:.0f} {height:.0f}" '
        f'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="{_FONT_SIZE}">',
        f"<defs>{''.join(markers)}</defs>",
        f'<rect {size} fill="#ffffff"/>',
        f'<g transform="translate({_MARGIN} {_MARGIN})">',
        *elements,
        "</g>",
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def _width(lines: list[str]) -> float:
    cells = (sum(1 + (east_asian_width(character) in "WF") for character in line) for line in lines)
    return _CHARACTER * max(cells, default=0)


def _port_y(box: Box, row: float) -> float:
    return 2 * _PADDING + _LINE * len(box.lines) + _PORT_ROW * (row + 0.5)


def _measured(box: Box, inputs: list[str], outputs: list[str]) -> Spot:
    width = max(_width(box.lines), _width(inputs) + _width(outputs) + 2 * _PADDING)
    return Spot(width + 2 * _PADDING, _port_y(box, max(len(inputs), len(outputs)) - 0.5))


def _text(x: float, y: float, text: str, look: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {look}>{escape(text, quote=False)}</text>'


def _box(box: Box, place: Spot, x: float, inputs: list[str], outputs: list[str]) -> Iterator[str]:
    (fill, outline), y = COLOURS[box.kind], place.y
    shape = f'x="{x:.0f}" y="{y:.0f}" width="{place.width:.0f}" height="{place.height:.0f}"'
    yield f'<rect {shape} rx="{2 if box.kind == "node" else 9}" fill="{fill}" stroke="{outline}"/>'
    for index, line in enumerate(box.lines):
        look = f'fill="{_FAINT_INK}"' if index else f'fill="{_INK}" font-weight="bold"'
        yield _text(x + _PADDING, y + _PADDING + _LINE * index + _FONT_SIZE, line, look)
    if inputs or outputs:
        yield f'<path d="M{x:.0f} {y + _port_y(box, -0.5):.0f}h{place.width:.0f}" stroke="{outline}"/>'
    for names, at, align in ((inputs, _PADDING, "start"), (outputs, place.width - _PADDING, "end")):
        for row, name in enumerate(names):
            yield _text(x + at, y + _port_y(box, row) + _FONT_SIZE / 3, name, f'fill="{_INK}" text-anchor="{align}"')


def _arrow(arrow: Arrow, route: Route, lefts: list[float]) -> str:
    steps: list[str] = []
    for (tail, at_tail), (head, at_head) in pairwise(route):
        x, y = lefts[tail.column + 1] - _COLUMN_GAP, tail.y + at_tail
        next_x, next_y = lefts[head.column], head.y + at_head
        steps.append(f"{'L' if steps else 'M'}{x:.0f} {y:.0f}")
        steps.append(f"C{x + _BEND:.0f} {y:.0f} {next_x - _BEND:.0f} {next_y:.0f} {next_x:.0f} {next_y:.0f}")
    return _path("".join(steps), is_ragged=arrow.is_ragged)


def _path(steps: str, *, is_ragged: bool) -> str:
    look = f'stroke="{RAGGED_COLOUR}" stroke-dasharray="5 3"' if is_ragged else f'stroke="{_FAINT_INK}"'
    return f'<path d="{steps}" fill="none" {look} marker-end="url(#{"ragged" if is_ragged else "port"})"/>'
