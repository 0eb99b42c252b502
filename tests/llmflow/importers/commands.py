import io
from pathlib import Path

from django.core.management import call_command

CAPTURES = Path(__file__).parents[2] / "captures"


def run(*arguments):
    """Returns the HCL and the report."""
    hcl, report = io.StringIO(), io.StringIO()
    call_command(*map(str, arguments), stdout=hcl, stderr=report)
    return hcl.getvalue(), report.getvalue()
