"""`manage.py`, except that a replica waits far longer for another to take its turn.

After the usual second it passes over the other replica, so a stall on a busy machine would change the order.
"""

import os
import sys

import django

from llmflow.cli import main

if __name__ == "__main__":
    os.environ.update(DJANGO_SETTINGS_MODULE="llmflow.settings", LLMFLOW_CONFIG=sys.argv[-1])
    django.setup()
    from proxy.scheduling import redis_queue

    redis_queue.REPLICA_WAIT_SECONDS *= 20
    main()
