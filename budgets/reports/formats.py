"""A report as JSON, as CSV, or pipe-delimited like `sreport --parsable2`, a piece at a time."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import chain

import orjson

from budgets.money import as_json_number
from budgets.reports.spend import Report

# Ends a report that failed part-way. It is neither valid JSON nor a full row.
FAILURE_LINE = "\nERROR: the report failed here and is incomplete\n"

# Where the comma is the decimal sign, a spreadsheet starts a cell after a semicolon, even within quotes.
_FORMULA_START = re.compile(r"(?:^|(?<=;))(?=[-=+@\t\r])")
_PIPE_ESCAPES = str.maketrans({"%": "%25", "|": "%7C", "\n": "%0A", "\r": "%0D"})


def as_json(report: Report) -> Iterator[str]:
    yield '{"data":['
    for place, row in enumerate(report.rows):
        fields = orjson.dumps(dict(zip(report.columns, row, strict=True)), default=as_json_number)
        yield f"{',' if place else ''}{fields.decode()}"
    yield "]}\n"


def as_csv(report: Report) -> Iterator[str]:
    line = io.StringIO()
    writer = csv.writer(line, lineterminator="\n")
    for row in chain([report.columns], report.rows):
        writer.writerow(map(_cell, row))
        yield line.getvalue()
        line.seek(0)
        line.truncate()


def as_parsable2(report: Report) -> Iterator[str]:
    for row in chain([report.columns], report.rows):
        yield "|".join(_cell(value).translate(_PIPE_ESCAPES) for value in row) + "\n"


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return _FORMULA_START.sub("'", value)
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


FORMATS: dict[str, Callable[[Report], Iterator[str]]] = {
    "csv": as_csv,
    "json": as_json,
    "parsable2": as_parsable2,
}
