"""Bounds the fields that multiply an engine's work or memory, or hide its output, and that no bill counts.

They hold on every endpoint that generates, since llama.cpp obeys a field even in an API that lacks it.
"""

from collections.abc import Callable
from functools import partial

from llmflow.core.config.schema import Model
from proxy.endpoints import fields
from proxy.endpoints.prepared import Body, Work, context_of
from proxy.endpoints.rewriting.parsing import encode
from proxy.errors import invalid

# An engine withholds output for as long as it might be the start of a stop string.
MAX_STRING_LENGTH = 128
MAX_SCHEMA_BYTES = 2 * 1024 * 1024
MAX_PATTERN_TOKENS = 256


def _log_probabilities(body: Body, field: str, model: Model) -> None:
    """Chat's `logprobs` is a flag, but llama.cpp takes a number there too. To vLLM, -1 means all."""
    if field == "logprobs" and str(body[field]).lower() in ("true", "false"):
        fields.flag(body, field)
    else:
        fields.integer(body, field, minimum=0, maximum=model.max_logprobs)


def _window(body: Body, field: str, model: Model) -> None:
    """llama.cpp sets memory aside for all of it, though no window can see more than the context."""
    body[field] = min(fields.integer(body, field, minimum=-1) or 0, context_of(model))


def _strings(most: int, body: Body, field: str, model: Model) -> None:
    given = body[field] if isinstance(body[field], list) else [body[field]]
    if len(given) > most or not all(
        isinstance(text, str) and len(text) <= MAX_STRING_LENGTH for text in given
    ):
        raise invalid(field, f'"{field}" may hold {most} strings, of {MAX_STRING_LENGTH} characters each.')


def _length(most: int, body: Body, field: str, model: Model) -> None:
    if not isinstance(body[field], str | list) or len(body[field]) > most:
        unit = "characters" if isinstance(body[field], str) else "items"
        raise invalid(field, f'"{field}" must be a list or a string, of at most {most} {unit}.')


def _biases(most: int, body: Body, field: str, model: Model) -> None:
    """llama.cpp also takes a list of pairs, and text in place of an ID, whose every token it then biases."""
    if not isinstance(given := body[field], dict | list) or len(given) > most:
        raise invalid(field, f'"{field}" must be an object of at most {most} tokens.')
    names = given if isinstance(given, dict) else (pair[0] for pair in given if pair and type(pair) is list)
    if any(isinstance(name, str) and len(name) > MAX_STRING_LENGTH for name in names):
        raise invalid(field, f'A text in "{field}" may have {MAX_STRING_LENGTH} characters.')


def _repetition(body: Body, field: str, model: Model) -> None:
    """vLLM's scheduler tries every size of pattern after every token, while all other requests wait."""
    for option in ("max_pattern_size", "min_pattern_size", "min_count"):
        fields.integer(fields.options(body, field), option, minimum=0, maximum=MAX_PATTERN_TOKENS)


def _schema(body: Body, field: str, model: Model) -> None:
    if len(encode({field: body[field]})) > MAX_SCHEMA_BYTES:
        raise invalid(field, f'"{field}" becomes a grammar, and may have {MAX_SCHEMA_BYTES} bytes.')


def _triggers(body: Body, field: str, model: Model) -> None:
    """llama.cpp would match the client's pattern against all output, in the thread that every slot shares."""
    if body[field]:
        raise invalid(
            field, f'The gateway cannot bound the work of "{field}". Send "tools" or "grammar" alone.'
        )


BOUNDS: dict[str, Callable[[Body, str, Model], None]] = {
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "n_probs"), _log_probabilities),
    **dict.fromkeys(("repeat_last_n", "dry_penalty_last_n"), _window),
    **dict.fromkeys(("stop", "stop_sequences", "dry_sequence_breakers"), partial(_strings, 64)),
    **dict.fromkeys(("bad_words", "preserved_tokens"), partial(_strings, 128)),
    **dict.fromkeys(
        ("reasoning_budget_start_tag", "reasoning_budget_end_tag", "reasoning_budget_end_tags"),
        partial(_strings, 16),
    ),
    **dict.fromkeys(("stop_token_ids", "logprob_token_ids"), partial(_length, 256)),
    "allowed_token_ids": partial(_length, 262_144),
    "reasoning_budget_message": partial(_length, 4096),
    "samplers": partial(_length, 16),
    "logit_bias": partial(_biases, 1024),
    "repetition_detection": _repetition,
    "grammar_triggers": _triggers,
    **dict.fromkeys(
        (
            "tools", "response_format", "text", "output_config", "grammar", "json_schema",
            "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
            "structural_tag",
        ),
        _schema,
    ),
}  # fmt: skip
_BOUNDED = frozenset(BOUNDS)
# No bound helps here: short stop strings can begin with every letter, and some tokens have no text.
_HIDING = frozenset({"stop", "stop_sequences", "logit_bias", "allowed_token_ids", "grammar"})
# As many as OpenAI allows. Real text does not keep ending in the start of one of so few.
FEW_STOP_STRINGS = 4


def apply_bounds(body: Body, model: Model, work: Work) -> None:
    for field in _BOUNDED.intersection(body):
        BOUNDS[field](body, field, model)
        if field in _HIDING and (value := body[field]):
            is_few = field.startswith("stop") and (isinstance(value, str) or len(value) <= FEW_STOP_STRINGS)
            work.may_hide_output = True
            work.may_hide_all_output |= not is_few
