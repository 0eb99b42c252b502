"""`manage.py`, except that the batches of a replica that has died are taken over sooner."""

import os
import sys

import django

from llmflow.cli import main

if __name__ == "__main__":
    os.environ.update(DJANGO_SETTINGS_MODULE="llmflow.settings", LLMFLOW_CONFIG=sys.argv[-1])
    django.setup()
    from proxy.batches.running import leases, runner

    runner.LOOK_SECONDS, leases.LEASE_SECONDS = 0.2, 1.5
    main()
