import pytest

from accounts.credentials import without_key


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("llmf-abc", "llmf-"),
        ("sk-1234", "sk-"),
        ("Bearer sk-1234", "Bearer sk-"),
        ("chatsk-AbCdEfGhIjKlMnOpQrStUv", "chatsk-"),
        ("task-planner", "task-planner"),
    ],
)
def test_text_is_cut_off_where_a_key_of_either_kind_begins(text, kept):
    assert without_key(text) == kept
