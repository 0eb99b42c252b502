"""An older vLLM refuses a prompt and an output limit that together pass its context.

If the limit is one that the gateway added, the request is sent again with the room that is left.
"""

import re

from proxy.endpoints.prepared import Body, PreparedRequest
from proxy.engines.kinds import VLLM
from proxy.engines.servers import Server
from proxy.errors import ApiError

_CONTEXT = re.compile(r"maximum context length is ([0-9]{1,9})")
# Some versions count only until the prompt is too long, and say "at least". That is no count.
_PROMPT = re.compile(r"\(([0-9]{1,9}) in the (?:messages|prompt)|request has ([0-9]{1,9}) input tokens")
_OVER_THE_CONTEXT_ALONE = "cannot be greater than max_model_len"


def makes_room(request: PreparedRequest, server: Server, refusal: ApiError) -> bool:
    """Whether the server's refusal may be down to our limit. It is true once for each server at most."""
    work, message = request.work, refusal.message
    is_overflow = refusal.code == "context_length_exceeded" or _OVER_THE_CONTEXT_ALONE in message
    if not (work.added_limit and is_overflow and request.engine is VLLM) or server.name in request.room_on:
        return False
    room = None
    # With several prompts, the refusal counts only the first that did not fit.
    if (context := _CONTEXT.search(message)) and (prompt := _PROMPT.search(message)) and work.prompts == 1:
        room = int(context[1]) - int(prompt[1] or prompt[2])
        if not 0 < room < (work.max_tokens or 0):
            return False
    request.room_on = {**request.room_on, server.name: room}
    return True


def fit_limit(body: Body, request: PreparedRequest, server: Server) -> None:
    """With no limit, vLLM stops by the end of its context, which its refusal showed to come first."""
    field, room = request.work.added_limit, request.room_on[server.name]
    if room:
        body[field] = room
    else:
        del body[field]
