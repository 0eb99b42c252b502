"""docs/reference/configuration.md, against the code."""

import json
import re
from dataclasses import MISSING
from pathlib import Path

from llmflow.core.config import Config
from llmflow.core.config.schema.identity import ProviderBlocks
from llmflow.core.config.sections import BlockRule, rules_of

PAGE = Path(__file__).parents[4] / "docs/reference/configuration.md"


def declared(section, block=""):
    for name, (_, rule) in rules_of(section).items():
        if isinstance(rule, BlockRule):
            # An organisation's provider has the same blocks as the top level's.
            outer = "" if name in rules_of(ProviderBlocks) else block
            yield from declared(rule.section, f"{outer}.{name}".lstrip("."))
        else:
            yield (block, name), "required" if rule.default is MISSING else rule.default


def documented():
    for heading, text in re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", PAGE.read_text(), re.MULTILINE):
        for block in re.findall(r"`(.+?)`", heading) or [""]:
            for name, cell in re.findall(r"^\| `(\w+)` \| (.+?) \|", text, re.MULTILINE):
                yield (
                    (block, name),
                    json.loads(cell.strip("`")) if "`" in cell else {"none": None}.get(cell, cell),
                )


def test_the_manual_has_every_attribute_with_its_default_and_no_other():
    assert dict(documented()) == dict(declared(Config))
