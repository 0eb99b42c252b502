from dataclasses import dataclass


# No slots: orjson writes a dataclass with a __dict__ several times faster.
@dataclass(kw_only=True)
class Record:
    """A `UsageRecord` on its way, and one line of the spool.

    Spools outlive upgrades. A new field needs a default; any other change needs a new spool format.
    """

    id: str
    org: str
    team: str
    key: str
    endpoint: str
    project: str = ""
    user_id: int = 0
    model: str = ""
    pool: str = ""
    tags: str = ""
    finished_at: float = 0.0
    streamed: bool = False
    sequences: int = 0
    outcome: str = "completed"
    status: int = 200
    error_code: str = ""
    error_message: str = ""
    upstream: str = ""
    attempts: int = 0
    priority: int | None = None
    borrowed: bool = False
    reclaims: int = 0
    reclaimed_slot_ms: int = 0
    queue_ms: int = 0
    first_token_ms: int | None = None
    total_ms: int = 0
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    cost: int = 0
    estimated: bool = False
    usage: int = 0
    # The requests that it stands for. In a flood, alike ones that cost nothing share one record.
    count: int = 1
    # The date in the billing zone. Empty in what was spooled before there was one, when days were UTC's.
    day: str = ""
    price: int = 0
    currency: str = ""
    # The funding code of the narrowest scope that has grants, and of each such scope.
    grant: str = ""
    grants: dict[str, str] | None = None
    # Stands for a front end's user who has no account, in place of `user_id`.
    pseudonym: str = ""
    waited_for: str = ""
    # How often its answer went on from where it had stopped: after a reclaim, and after losing its server.
    pauses: int = 0
    moves: int = 0
    # The gaps that both left in its answer.
    paused_ms: int = 0
    # The audio that it is charged for.
    audio_ms: int = 0
    # The `id` in the body of its answer.
    answer_id: str = ""
