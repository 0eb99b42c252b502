import pytest

from proxy import runtime
from proxy.declared.apply import apply
from tests.support.configuration import BASE, model, pool, write_config

NOWHERE = "http://engine.example"
FILE = BASE + pool() + model(NOWHERE)

RENAMED_ORG = ('org "north" {', 'org "North U" {\nrenamed_from = "north"')
RENAMED_TEAM = ('team "nlp" {}', 'team "language" { renamed_from = "nlp" }')
RENAMED_MODEL = ('model "chat" {', 'model "chat-1" {\naliases = ["chat"]')
RENAMED_POOL = ('pool "main" {', 'pool "h100" {\nrenamed_from = "main"', '= "main"\n  key', '= "h100"\n  key')
ALL_RENAMED = (*RENAMED_ORG, *RENAMED_TEAM, *RENAMED_MODEL, *RENAMED_POOL)


def edited(text, *edits):
    """Each pair of edits is a text and what replaces it."""
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.fixture
def load(db, configure):
    """Takes up the usual file with these edits, as a start or a reload does. The usual one is loaded."""

    def load_edited(*edits, extra=""):
        apply(configure(extra, base=edited(FILE, *edits)))

    load_edited()
    return load_edited


@pytest.fixture
def reload(tmp_path, engine):
    async def reload_edited(*edits):
        write_config(tmp_path, base=edited(FILE, NOWHERE, engine.url, *edits))
        await runtime.reload()

    return reload_edited
