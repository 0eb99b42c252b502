"""Results as an SVG: one panel of stacked slots over time for each."""

from collections.abc import Iterator, Sequence
from html import escape

from fairshare.simulation.scenario import Policy, Result, Scenario

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999"]
WIDTH, LEFT, RIGHT = 860, 56, 836
PLOT_HEIGHT, PANEL_HEIGHT = 120, 180
LEGEND_COLUMNS, LINE_HEIGHT = 3, 22
POINTS = 150
TITLES = {
    Policy.LLMFLOW: "With llmflow",
    Policy.PRIORITIES_ONLY: "With priority numbers but no queue",
    Policy.NO_PRIORITIES: "Straight to the engine",
}


def chart(scenario: Scenario, results: Sequence[Result]) -> str:
    # Where the engines ignore priorities, the last two policies give the same picture.
    if len(results) > 1 and results[-1].running == results[-2].running:
        results = results[:-1]
    top = 76 + LINE_HEIGHT * (1 + (len(scenario.orgs) - 1) // LEGEND_COLUMNS)
    height = top + PANEL_HEIGHT * len(results) - 24
    peak = max(1, *(round(sum(second.values())) for result in results for second in result.running))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#24292f">',
        "<title>Slots in use by each organisation over time</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#fff"/>',
        _text(LEFT, 30, "Slots in use by each organisation (simulated)", 'font-size="17" font-weight="600"'),
        *_legend(scenario),
    ]
    for number, result in enumerate(results):
        panel = _panel(scenario, result, peak)
        parts += [f'<g transform="translate(0 {top + number * PANEL_HEIGHT})">', *panel, "</g>"]
    return "\n".join([*parts, "</svg>", ""])


def _legend(scenario: Scenario) -> Iterator[str]:
    for number, org in enumerate(scenario.orgs):
        row, column = divmod(number, LEGEND_COLUMNS)
        x, y = LEFT + column * (RIGHT - LEFT) // LEGEND_COLUMNS, 56 + row * LINE_HEIGHT
        yield f'<rect x="{x}" y="{y - 11}" width="12" height="12" rx="2" fill="{_colour(number)}"/>'
        yield _text(x + 18, y, f"{org}, share {float(scenario.settings.shares.get(org, 0)):.1%}")


def _panel(scenario: Scenario, result: Result, peak: int) -> Iterator[str]:
    def x(second: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * second / scenario.seconds, 1)

    def y(slots: float) -> float:
        return round(PLOT_HEIGHT * (1 - slots / peak), 1)

    width = -(-scenario.seconds // POINTS)
    spans = [range(at, min(at + width, scenario.seconds)) for at in range(0, scenario.seconds, width)]
    times = [0, *((span.start + span.stop) / 2 for span in spans), scenario.seconds]
    floor = [0.0] * len(times)
    for number, org in enumerate(scenario.orgs):
        means = [result.mean_running((org,), span) for span in [spans[0], *spans, spans[-1]]]
        roof = [below + mean for below, mean in zip(floor, means, strict=True)]
        outline = [*zip(times, roof, strict=True), *reversed([*zip(times, floor, strict=True)])]
        points = " ".join(f"{x(second):g},{y(slots):g}" for second, slots in outline)
        yield f'<polygon points="{points}" fill="{_colour(number)}"/>'
        floor = roof
    received = " : ".join(
        f"{result.fraction_received((org,), scenario.contested):.1%}" for org in scenario.orgs[:6]
    )
    yield _text(LEFT, -9, TITLES[result.policy], 'font-size="14" font-weight="600"')
    yield _text(RIGHT, -9, f"while all compete, {received}", 'text-anchor="end"')
    for slots in (0, peak // 2, peak):
        yield _text(LEFT - 8, y(slots) + 4, str(slots), 'text-anchor="end" fill="#57606a"')
    for second in sorted({scenario.seconds * sixth // 6 for sixth in range(7)}):
        yield _text(x(second), PLOT_HEIGHT + 17, f"{second} s", 'text-anchor="middle" fill="#57606a"')


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(words)}</text>'
