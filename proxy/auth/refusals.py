from accounts.callers import Caller
from proxy.errors import ApiError


class KeyRefused(ApiError):
    """The refusal of a key that the gateway knows. It leaves a record, by which the key's people learn why.

    The record can say more than the client is told.
    """

    def __init__(self, told: ApiError, caller: Caller, code: str = "", reason: str = "") -> None:
        super().__init__(told.status, told.code, told.message, retry_after=told.retry_after)
        self.caller, self.recorded_code, self.reason = caller, code or told.code, reason or told.message
