"""The project: settings, routing, the server and the command line."""

import sys

# httpx imports the first for its command line, and DRF the second for fields that we do not use. Both can do
# without, and together they take a tenth of an idle gateway's memory.
for _unused in ("httpx._main", "django.contrib.postgres"):
    sys.modules.setdefault(_unused, None)  # type: ignore[arg-type]
