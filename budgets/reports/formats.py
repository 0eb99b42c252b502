"""A report as JSON, as CSV, or pipe-delimited like `sreport --parsable2`, a piece at a time."""

import csv
import io
from collections.abc import Callable, Iterator
from decimal import Decimal

import orjson

from budgets.reports.spend import Report

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_PIPE_ESCAPES = str.maketrans({"%": "%25", "|": "%7C", "\n": "%0A", "\r": "%0D"})


def as_json(report: Report) -> Iterator[str]:
    yield '{"data":['
    for place, row in enumerate(report.rows):
        # A fragment keeps every digit of an amount, which a float would not.
        fields = orjson.dumps(
            dict(zip(report.columns, row, strict=True)), default=lambda n: orjson.Fragment(f"{n:f}")
        )
        yield f"{',' if place else ''}{fields.decode()}"
    yield "]}\n"


def as_csv(report: Report) -> Iterator[str]:
    for row in (report.columns, *report.rows):
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(map(_cell, row))
        yield line.getvalue()


def as_parsable2(report: Report) -> Iterator[str]:
    for row in (report.columns, *report.rows):
        yield "|".join(_cell(value).translate(_PIPE_ESCAPES) for value in row) + "\n"


def _cell(value: object) -> str:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"  # A spreadsheet would run it.
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


FORMATS: dict[str, Callable[[Report], Iterator[str]]] = {
    "csv": as_csv,
    "json": as_json,
    "parsable2": as_parsable2,
}
