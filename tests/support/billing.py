"""A billing block, and usage that is recorded under it."""

import csv
import io

from django.core.management import call_command

from budgets.money import Tokens, cost_of
from budgets.periods import local_day
from llmflow.core import config
from tests.support.usage import record


def billing(per_gpu_hour="2.50", zone="Europe/Paris", currency="EUR"):
    return f'billing {{\ncurrency = "{currency}"\nper_gpu_hour = {per_gpu_hour}\ntime_zone = "{zone}"\n}}\n'


def billed(when=None, tokens=None, **fields):
    """A record with the day and the prices that the active configuration gives it."""
    made, settings = record(when, **fields), config.current()
    made.day = local_day(made.finished_at).isoformat()
    made.price, made.currency = settings.billing.price, settings.billing.currency
    if tokens:
        made.prompt_tokens, made.completion_tokens, made.cached_tokens = Tokens(*tokens)
        made.cost = cost_of(Tokens(*tokens), settings.models[made.model].cost)
    return made


def exported(*arguments):
    call_command("export", *arguments, stdout=(out := io.StringIO()))
    return list(csv.DictReader(io.StringIO(out.getvalue())))
