"""Reads what LiteLLM knows of a model's kind and of its fallbacks."""

from collections.abc import Collection, Mapping

from llmflow.importers.litellm.config import LiteLLMConfig
from llmflow.importers.report import Report
from llmflow.importers.sources import ImportFailed

_KINDS = {
    **dict.fromkeys(("chat", "completion", "responses"), "chat"),
    "embedding": "embedding",
    "rerank": "rerank",
    "audio_transcription": "transcription",
}
ANY_MODEL = "*"


def kind_of(name: str, source: LiteLLMConfig, report: Report) -> str | None:
    """None leaves it to the probes."""
    stated = (each.info.get("mode") for each in source.deployments if each.name == name)
    modes = {source.text(mode, f"the mode of {name}").lower() for mode in stated} - {""}
    kinds = set(map(_KINDS.get, modes))
    if len(kinds) > 1 or None in kinds:
        report.note("Modes that are not carried over", f"{name}: {', '.join(sorted(modes))}")
        return None
    return next(iter(kinds), None)


def fallbacks_of(
    kinds: Mapping[str, str | None], source: LiteLLMConfig, report: Report
) -> dict[str, list[str]]:
    """`kinds` has each model that is carried over."""
    lists = _lists(source, kinds)
    for name in sorted(lists.keys() - {ANY_MODEL, *kinds}):
        report.note("Fallbacks that are left out", f"those of {name}, which is left out")
    found: dict[str, list[str]] = {}
    for name in kinds:
        found[name] = []
        for other in dict.fromkeys(lists.get(name, lists.get(ANY_MODEL, ()))):
            if other == name:
                continue
            if reason := _obstacle(name, other, kinds):
                report.note("Fallbacks that are left out", f"{other} for {name}, since {reason}")
            else:
                found[name].append(other)
    return found


def _lists(source: LiteLLMConfig, models: Collection[str]) -> dict[str, list[str]]:
    """The first entry for a model counts."""

    def name_in(value: object) -> str:
        name = source.text(value.get("model") if isinstance(value, dict) else value, "a fallback")
        return name if name in models else source.aliases.get(name, name)

    entries = source.settings.get("fallbacks") or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ImportFailed("in LiteLLM's configuration, fallbacks must be a list like [{large: [small]}]")
    lists: dict[str, list[str]] = {}
    for entry in (*entries, {ANY_MODEL: source.settings.get("default_fallbacks") or []}):
        for name, others in entry.items():
            listed = others if isinstance(others, list) else [others]
            lists.setdefault(name_in(name), list(filter(None, map(name_in, listed))))
    return lists


def _obstacle(name: str, other: str, kinds: Mapping[str, str | None]) -> str | None:
    if other not in kinds:
        return "it is left out"
    if kinds[name] == "embedding":
        return "two models' embeddings cannot be compared"
    if kinds[name] and kinds[other] not in (None, kinds[name]):
        return "it is of another kind"
    return None
