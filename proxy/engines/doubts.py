"""How a server is other than the file says. The log, `doctor` and the console all use these sentences."""

from collections.abc import Iterable, Iterator

from llmflow.core.config.schema import Model
from proxy.engines.facts import ServerFacts
from proxy.engines.kind_probes import Kinds

SGLANG = "sglang"
# The engine of `quickstart`, which has neither a queue nor a cache.
SIMULATED = "llmflow-simulated"
MAX_NAME_LENGTH = 40


def is_unknown(facts: ServerFacts) -> bool:
    """Whether it has answered, and is none of the engines that the gateway knows."""
    return not facts.engine and bool(facts.models) and facts.stranger != SIMULATED


def doubts_about(facts: ServerFacts, kinds: Kinds | None, models: Iterable[Model]) -> list[str]:
    """Each ends with what to do. None holds an address."""
    doubts = (doubt for model in models for doubt in _doubts(facts, kinds, model))
    return list(dict.fromkeys(doubts))


def _doubts(facts: ServerFacts, kinds: Kinds | None, model: Model) -> Iterator[str]:
    expected = model.engine or "vllm"
    if facts.stranger == SGLANG:
        yield (
            f"It is SGLang, not {expected}. Its priorities run the other way, so all requests get the same, "
            "and it may ignore the cache salt. Use vLLM, or start it with --enable-cache-report, so that "
            "the gateway can probe its cache."
        )
    elif is_unknown(facts):
        what = f'calls itself "{facts.stranger[:MAX_NAME_LENGTH]}"' if facts.stranger else "gives no name"
        yield (
            f"It {what}, and is treated as {expected}, but may ignore priorities and the cache salt. "
            "Use vLLM or llama.cpp."
        )
    elif facts.engine and model.engine not in (None, facts.engine):
        yield f'It is {facts.engine}, not {expected}, and is treated so. Remove engine = "{expected}".'
    if kinds and model.kind not in (None, *kinds):
        yield f'It serves {" and ".join(kinds)}, not {model.kind}. Correct the kind of "{model.name}".'
