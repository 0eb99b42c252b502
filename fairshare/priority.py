"""The number sent to vLLM, which admits the lowest first and preempts the highest first."""

BORROWER_BASE = 10
RANK_STEP = 10
MAX_RANK = 9


def within_share(batch: bool) -> int:
    return int(batch)


def borrowing(rank: int, batch: bool) -> int:
    return BORROWER_BASE + RANK_STEP * min(rank, MAX_RANK) + int(batch)
