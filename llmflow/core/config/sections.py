"""Declares what a block may hold, and decodes a parsed block into its frozen dataclass."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, TypeVar

from llmflow.core.config import go_gateway, values
from llmflow.core.config.problems import Position, Problem, setting_suggestion
from llmflow.core.config.secret_references import FileReference
from llmflow.core.config.syntax import Block

S = TypeVar("S", bound="Section")


@dataclass(frozen=True)
class Positions:
    """Where a section and its attributes were written."""

    position: Position = field(default_factory=Position)
    attributes: Mapping[str, Position] = field(default_factory=dict)

    def problem(self, attribute: str, message: str) -> Problem:
        return Problem(self.attributes.get(attribute, self.position), message)


@dataclass(frozen=True, kw_only=True)
class Section:
    """The validated settings of one block of the file."""

    source: Positions = field(default_factory=Positions, compare=False, repr=False)

    def check(self) -> Iterator[Problem]:
        """Problems that involve several attributes. An invalid attribute is None or its default here."""
        return iter(())

    def walk(self) -> Iterator["Section"]:
        """This section and every section inside it."""
        yield self
        for declared in fields(self):
            value = getattr(self, declared.name)
            children = value.values() if isinstance(value, Mapping) else value
            for child in children if isinstance(value, Mapping | tuple) else [value]:
                if isinstance(child, Section):
                    yield from child.walk()


@dataclass(frozen=True)
class AttributeRule:
    name: str | None
    read: Callable[[object], Any]
    default: object


@dataclass(frozen=True)
class BlockRule:
    name: str | None
    section: type[Section]
    count: Literal["one", "repeated", "labelled"]


def label(read: Callable[[object], str] = values.name) -> Any:
    return field(metadata={"label": read})


def attribute(read: Callable[[object], Any], default: object = MISSING, *, name: str | None = None) -> Any:
    """An attribute, required unless it has a default. A default is written as it would be in the file."""
    metadata = {"rule": AttributeRule(name, read, default)}
    if default is MISSING:
        return field(metadata=metadata)
    return field(default=read(default) if isinstance(default, str | list) else default, metadata=metadata)


def block(section: type[Section]) -> Any:
    """A block whose absence means its defaults."""
    return field(default_factory=section, metadata={"rule": BlockRule(None, section, "one")})


def optional_block(section: type[Section]) -> Any:
    """A block whose absence switches a feature off."""
    return field(default=None, metadata={"rule": BlockRule(None, section, "one")})


def repeated_blocks(name: str, section: type[Section]) -> Any:
    return field(default=(), metadata={"rule": BlockRule(name, section, "repeated")})


def labelled_blocks(name: str, section: type[Section]) -> Any:
    return field(default_factory=dict, metadata={"rule": BlockRule(name, section, "labelled")})


def rules_of(section: type[Section]) -> dict[str, tuple[str, AttributeRule | BlockRule]]:
    """Each name that the file may use, with the field that it fills and how."""
    declared = ((item.name, item.metadata["rule"]) for item in fields(section) if "rule" in item.metadata)
    return {rule.name or field_name: (field_name, rule) for field_name, rule in declared}


class Decoder:
    """Turns parsed blocks into sections. It goes on after a problem, so that one run lists them all."""

    def __init__(self, folder: Path, problems: list[Problem]) -> None:
        self._folder = folder
        self._problems = problems

    def decode(self, section: type[S], parsed: Block, **given: Any) -> S:
        rules = rules_of(section)
        self._report_unknown(parsed, rules)
        given |= self._label(section, parsed)
        for name, (field_name, rule) in rules.items():
            if isinstance(rule, AttributeRule):
                given[field_name] = self._attribute(name, rule, parsed)
            elif found := [child for child in parsed.blocks if child.kind == name]:
                given[field_name] = self._blocks(rule, found)
        positions = {name: written.position for name, written in parsed.attributes.items()}
        decoded = section(source=Positions(parsed.position, positions), **given)
        self._problems.extend(decoded.check())
        return decoded

    def _report(self, position: Position, message: str) -> None:
        self._problems.append(Problem(position, message))

    def _report_unknown(self, parsed: Block, rules: Mapping[str, tuple[str, object]]) -> None:
        where = f"in {parsed.kind}" if parsed.kind else "at the top level"
        written = [(name, item.position, "attribute") for name, item in parsed.attributes.items()]
        written += [(child.kind, child.position, "block") for child in parsed.blocks]
        for name, position, kind in written:
            if name not in rules:
                hint = go_gateway.advice_on(parsed.kind, name) or setting_suggestion(name, rules)
                self._report(position, f'unknown {kind} "{name}" {where}{hint}')
            elif (is_block := isinstance(rules[name][1], BlockRule)) != (kind == "block"):
                form = f"a block: write {name} {{ ... }}" if is_block else f"an attribute: write {name} = ..."
                self._report(position, f'"{name}" is {form}')

    def _label(self, section: type[Section], parsed: Block) -> dict[str, str]:
        declared = next((item for item in fields(section) if "label" in item.metadata), None)
        if declared is None:
            if parsed.labels:
                hint = f"; {go_gateway.LABELLED_JWT}" if parsed.kind == "jwt" else ""
                self._report(parsed.position, f"{parsed.kind} takes no label{hint}")
            return {}
        if len(parsed.labels) != 1:
            self._report(parsed.position, f'{parsed.kind} takes one label: {parsed.kind} "name" {{ ... }}')
            return {declared.name: ""}
        try:
            declared.metadata["label"](parsed.labels[0])
        except ValueError as error:
            self._report(parsed.position, f"the name of this {parsed.kind} {error}")
        return {declared.name: parsed.labels[0]}

    def _attribute(self, name: str, rule: AttributeRule, parsed: Block) -> Any:
        written = parsed.attributes.get(name)
        if written and written.value is not None:
            try:
                return self._resolve_path(rule.read(written.value))
            except ValueError as error:
                self._report(written.position, f"{name} {error}")
        elif rule.default is MISSING and (written is None or written.evaluated):
            self._report(parsed.position, f'{parsed.kind} needs "{name}"')
        if isinstance(rule.default, str | list):
            return self._resolve_path(rule.read(rule.default))
        return None if rule.default is MISSING else rule.default

    def _resolve_path(self, value: object) -> object:
        """Paths are relative to the configuration file, not to where the command was run."""
        if isinstance(value, FileReference):
            return FileReference(self._folder / value.path)
        return self._folder / value if isinstance(value, Path) else value

    def _blocks(self, rule: BlockRule, found: list[Block]) -> object:
        decoded = [self.decode(rule.section, child) for child in found]
        if rule.count == "repeated":
            return tuple(decoded)
        first: dict[str, Section] = {}
        for child, section in zip(found, decoded, strict=True):
            name = "".join(child.labels[:1]) if rule.count == "labelled" else ""
            if (earlier := first.setdefault(name, section)) is not section:
                what = f'{child.kind} "{name}"' if name else child.kind
                self._report(
                    child.position, f"{what} is already declared on line {earlier.source.position.line}"
                )
        return MappingProxyType(first) if rule.count == "labelled" else decoded[0]
