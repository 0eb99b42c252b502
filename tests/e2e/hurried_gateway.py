"""`manage.py`, doing in a second what takes a gateway hours: noting, rotating files and deleting records."""

import os
import sys

import django

from llmflow.cli import main

if __name__ == "__main__":
    os.environ.update(DJANGO_SETTINGS_MODULE="llmflow.settings", LLMFLOW_CONFIG=sys.argv[-1])
    django.setup()
    from budgets.ledger import retention, spool
    from budgets.periods import Window
    from proxy.pipeline import running, unrecorded

    running.NOTE_SECONDS = unrecorded.NOTE_SECONDS = retention.PRUNE_SECONDS = 0.05
    spool.SEGMENT_BYTES = 64 * 1024
    # Records are otherwise deleted only by whole hours.
    retention.window_of = lambda span, moment: Window(moment, moment)
    main()
