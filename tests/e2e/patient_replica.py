"""`manage.py`, except that the scheduler waits far longer for a replica to take its slot.

After the usual second it passes over the replica, so a stall on a busy machine would change the order.
"""

import os
import sys

import django

from llmflow.cli import main

if __name__ == "__main__":
    os.environ.update(DJANGO_SETTINGS_MODULE="llmflow.settings", LLMFLOW_CONFIG=sys.argv[-1])
    django.setup()
    from proxy.scheduling import pool_lease

    pool_lease.PATIENCE_SECONDS *= 20
    main()
