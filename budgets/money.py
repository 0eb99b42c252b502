"""Costs, in whole nano-GPU-hours so that sums are exact."""

from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple, TypeVar

import orjson

from llmflow.core.config.schema import Cost
from llmflow.core.config.schema.billing import PRICE_PLACES

K = TypeVar("K")

NANO = 10**9
# What one token costs, in nano-GPU-hours, at a price of one GPU-hour per million tokens.
NANO_PER_TOKEN = NANO // 10**6
MS_PER_MINUTE = 60_000
# Where tokens are counted, a minute of audio stands for so many, as it does at the default prices.
TOKENS_PER_MINUTE = 1000


class Tokens(NamedTuple):
    prompt: int = 0
    completion: int = 0
    # The part of `prompt` that the engine had cached.
    cached: int = 0

    @property
    def total(self) -> int:
        return self.prompt + self.completion


def cost_of(tokens: Tokens, prices: Cost) -> int:
    fresh = (tokens.prompt - tokens.cached) * prices.input_per_mtok
    exact = fresh + tokens.cached * prices.cached_per_mtok + tokens.completion * prices.output_per_mtok
    return round(exact * NANO_PER_TOKEN)


def cost_of_audio(audio_ms: int, prices: Cost) -> int:
    return round(audio_ms * prices.audio_per_minute * NANO / MS_PER_MINUTE)


def audio_as_tokens(audio_ms: int) -> int:
    return -(-audio_ms * TOKENS_PER_MINUTE // MS_PER_MINUTE)


def rests_on_default_price(tokens: Tokens, prices: Cost) -> bool:
    """Whether any of the cost comes from a price that the file leaves out, which makes it an estimate."""
    return bool(
        (prices.stated_input is None and tokens.prompt > tokens.cached)
        or (prices.stated_output is None and tokens.completion)
        or (prices.stated_cached is None and tokens.cached and prices.cached_per_mtok)
    )


def usage_of(tokens: Tokens, prices: Cost) -> int:
    """What counts towards fair share: the cost, or a GPU-hour a million tokens for a model that is free."""
    return tokens.total * NANO_PER_TOKEN if prices.is_free else cost_of(tokens, prices)


def shared_out(cost: int, weights: Mapping[K, int]) -> dict[K, int]:
    """In proportion to the weights. The largest takes what rounding leaves, so the parts add up."""
    whole = sum(weights.values())
    parts = {name: cost * weight // whole for name, weight in weights.items()}
    parts[max(weights, key=weights.__getitem__)] += cost - sum(parts.values())
    return parts


def nano(hours: Decimal | int) -> int:
    return round(hours * NANO)


def gpu_hours(cost: int) -> Decimal:
    return Decimal(cost).scaleb(-9)


def money_of(cost: int, price: int) -> Decimal:
    """What a cost comes to at a price in millionths for each GPU-hour, not rounded to any coin."""
    return Decimal(cost * price).scaleb(-9 - PRICE_PLACES)


def as_json_number(amount: Decimal) -> orjson.Fragment:
    """For orjson's `default`. A fragment keeps every digit, which a float would not."""
    return orjson.Fragment(f"{amount:f}")
