"""What counts against a budget, as a column of any query of budgets.

It is written in SQL, since Django takes far longer to build these subqueries than the database to answer.
"""

from datetime import date
from typing import Any

from django.db.models import BigIntegerField, Func

from budgets.models import REPEATING
from budgets.periods import days_of

_FIELDS = ("kind", "scope", "model", "label", "period", "org__name", "team__name")

_BY_PERIOD = "CASE {period} WHEN 'day' THEN %s WHEN 'week' THEN %s WHEN 'month' THEN %s ELSE %s END"
_SUM = f"""
    SELECT COALESCE(SUM(days.{{column}}), 0) FROM budgets_scopespend days
    WHERE days.day >= {_BY_PERIOD} AND days.day < {_BY_PERIOD}
"""
# The same as `spellings_of`.
_SCOPES = """
    SELECT {scope} UNION ALL
    SELECT REPLACE({scope}, ':' || renamed.current, ':' || renamed.former) FROM accounts_rename renamed
    WHERE {kind} NOT IN ('key', 'tag')
    AND renamed.kind = CASE {kind} WHEN 'org' THEN 'org' ELSE 'team' END
    AND renamed.current = COALESCE({org__name}, {team__name})
"""
_COUNTS = """
    CASE WHEN {period} = 'once' THEN days."grant" = {label} WHEN {model} = '' THEN TRUE
    ELSE days.model = {model} OR days.model IN (
        SELECT former FROM accounts_rename renamed WHERE renamed.kind = 'model' AND renamed.current = {model}
    ) END
"""
# The second sum is right for every budget. The first is quicker, and most need no more.
_SPEND = f"""
    CASE WHEN {{period}} <> 'once' AND {{model}} = '' AND NOT EXISTS (SELECT 1 FROM accounts_rename)
    THEN ({_SUM} AND days.scope = {{scope}})
    ELSE ({_SUM} AND days.scope IN ({_SCOPES}) AND {_COUNTS}) END
"""


class BudgetSpend(Func):
    """The sum of one column of `ScopeSpend` in the budget's present period, under any former name."""

    output_field = BigIntegerField()

    def __init__(self, column: str, today: date) -> None:
        super().__init__(*_FIELDS)
        # A grant counts whatever was charged to it, also by a request that outlasted it.
        ranges = [*(days_of(period, today) for period in REPEATING), (date.min, date.max)]
        self.column, self.days = column, tuple(ends[side] for side in (0, 1) for ends in ranges)

    def as_sql(
        self, compiler: Any, connection: Any, *args: Any, **context: Any
    ) -> tuple[str, tuple[Any, ...]]:
        columns = (compiler.compile(field)[0] for field in self.source_expressions)
        return _SPEND.format(column=self.column, **dict(zip(_FIELDS, columns, strict=True))), self.days * 2
