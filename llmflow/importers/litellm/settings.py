"""Finds the settings that bind every key. LiteLLM's console stores them in its database, beside the file."""

import contextlib
from ipaddress import ip_address

from llmflow.importers.litellm.config import SECTIONS, LiteLLMConfig, texts_in
from llmflow.importers.litellm.database import Tables, mapping
from llmflow.importers.wanted import in_all


class Settings:
    """Versions differ in which of the two places counts, so the stricter does."""

    def __init__(self, source: LiteLLMConfig, tables: Tables) -> None:
        self._source = source
        stored = (
            mapping(row.get("param_value")) for row in tables["Config"] if row["param_name"] in SECTIONS
        )
        self._places = [source.settings, *stored]

    def is_on(self, setting: str) -> bool:
        return any(self._source.text(place.get(setting), setting).lower() == "true" for place in self._places)

    def allowed_addresses(self) -> frozenset[str] | None:
        lists = (place.get("allowed_ips") for place in self._places)
        return in_all(*(self._addresses_in(entries) for entries in lists if entries is not None))

    def _addresses_in(self, entries: object) -> frozenset[str]:
        """LiteLLM compares them as text, so a prefix lets nobody in."""
        found = set()
        for entry in texts_in(entries):
            with contextlib.suppress(ValueError):
                found.add(str(ip_address(self._source.text(entry, "allowed_ips"))))
        return frozenset(found)
