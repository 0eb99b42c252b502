"""A record's way from a finished request, through the spool, into the database."""

from budgets.ledger.record import Record
from budgets.ledger.writer import Ledger
