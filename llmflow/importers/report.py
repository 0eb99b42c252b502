"""What an import changes and what it cannot carry over, for the operator to read."""

from collections.abc import Iterator

SHOWN_OF_EACH = 10
MAX_LINE_LENGTH = 200


class Report:
    def __init__(self) -> None:
        # Under each heading, what it applies to.
        self.changes: dict[str, list[str]] = {}
        self.notes: dict[str, list[str]] = {}

    def change(self, heading: str, subject: object) -> None:
        self.changes.setdefault(heading, []).append(str(subject))

    def note(self, heading: str, subject: object) -> None:
        self.notes.setdefault(heading, []).append(str(subject))

    def lines(self, in_full: bool) -> Iterator[str]:
        for title, groups in (("Changes", self.changes), ("Not as in the source", self.notes)):
            if groups:
                yield f"{title}:"
            for heading, subjects in groups.items():
                yield f"  {heading} ({len(subjects):,})"
                shown = subjects if in_full else subjects[:SHOWN_OF_EACH]
                yield from (f"    {printable(subject)[:MAX_LINE_LENGTH]}" for subject in shown)
                if len(shown) < len(subjects):
                    yield f"    and {len(subjects) - len(shown):,} more, which --full lists"


def printable(text: str) -> str:
    """Anyone can name a key, and a name must not steer the operator's terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)
