"""Turns tokens into deltas, holding back what an engine's parsers do. A resume loses what they held."""

import re

from tests.support.simulated.scripts import CALL, END, END_CALL, END_THINK, THINK

# What may yet become a tag.
_HELD = re.compile(r"<(function)?$")


class Parser:
    def __init__(self, reasoning_field, *, is_chat, is_thinking):
        self._reasoning_field, self._is_chat, self._is_thinking = reasoning_field, is_chat, is_thinking
        self._bytes, self._held, self._call_part = b"", "", None
        self.calls = 0

    def read(self, token, *, is_last):
        """The delta for one token, which may be empty."""
        field = self._reasoning_field if self._is_thinking else "content"
        text = ""
        if self._is_chat and token in (THINK, END_THINK):
            self._is_thinking = token == THINK
        elif self._is_chat and token in (CALL, END_CALL):
            self._call_part = "name" if token == CALL else None
        elif self._call_part and token != END:
            return {"tool_calls": [self._read_call(self._decode(token))]}
        elif token != END:
            text = self._decode(token)
        held = _HELD.search(self._held + text) if text and self._is_chat and not is_last else None
        text, self._held = self._held + text, held[0] if held else ""
        text = text.removesuffix(self._held)
        return {field: text} if text else {}

    def _decode(self, token):
        """Nothing at all while the last character is incomplete."""
        text = (self._bytes + token).decode(errors="replace")
        self._bytes = self._bytes + token if text.endswith("\ufffd") else b""
        return "" if self._bytes else text

    def _read_call(self, text):
        if self._call_part == "name":
            self._call_part, self.calls = "space", self.calls + 1
            call = {"id": f"call_{self.calls}", "type": "function", "function": {"name": text}}
        else:
            call = {"function": {"arguments": text.lstrip() if self._call_part == "space" else text}}
            self._call_part = "arguments"
        return {"index": self.calls - 1, **call}
