import enum
from typing import NamedTuple


class Verdict(enum.StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "FAILED"
    UNCHECKED = "unchecked"


class Finding(NamedTuple):
    verdict: Verdict
    subject: str
    # Unless all is well, it ends with what to do.
    message: str

    def __str__(self) -> str:
        return f"{self.verdict:9}  {self.subject}: {self.message}"
