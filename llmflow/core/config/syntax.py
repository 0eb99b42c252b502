"""HCL text as blocks and evaluated attributes, each with its position."""

from dataclasses import dataclass, field

from lark import Token

from llmflow.core.config.expressions import Node, Value, evaluate, source_text
from llmflow.core.config.grammar import parse, position_of, subtrees
from llmflow.core.config.problems import Position, Problem, ProblemError


@dataclass(frozen=True)
class Attribute:
    position: Position
    value: Value
    # False if the expression had an error, so that the attribute is not also reported as missing.
    evaluated: bool = True


@dataclass
class Block:
    kind: str = ""
    labels: tuple[str, ...] = ()
    position: Position = field(default_factory=Position)
    attributes: dict[str, Attribute] = field(default_factory=dict)
    blocks: list["Block"] = field(default_factory=list)


def read_blocks(text: str, problems: list[Problem]) -> Block:
    """The file as one unnamed block. Raises `ProblemError` if it does not parse at all."""
    (body,) = subtrees(parse(text))
    return _fill(Block(), body, problems)


def _fill(block: Block, body: Node, problems: list[Problem]) -> Block:
    previous_line = 0
    for node in subtrees(body):
        if node.meta.line == previous_line:
            problems.append(Problem(position_of(node), "each attribute or block needs a line of its own"))
        previous_line = _last_line(node)
        if node.data == "attribute":
            _add_attribute(block, node, problems)
        else:
            block.blocks.append(_read_block(node, problems))
    return block


def _last_line(node: Node) -> int:
    # The node of a heredoc or an operation includes the line ends after it, so its own end is too late.
    tokens = (token for tree in node.iter_subtrees() for token in tree.children if isinstance(token, Token))
    written = (token for token in tokens if token.type != "NL_OR_COMMENT")
    return max((token.line or 0) + token.rstrip().count("\n") for token in written)


def _add_attribute(block: Block, node: Node, problems: list[Problem]) -> None:
    name_node, expression = subtrees(node)
    name, position = source_text(name_node), position_of(node)
    if first := block.attributes.get(name):
        problems.append(Problem(position, f'"{name}" is already set on line {first.position.line}'))
        return
    try:
        block.attributes[name] = Attribute(position, evaluate(expression))
    except ProblemError as error:
        problems.append(error.problem)
        block.attributes[name] = Attribute(position, None, evaluated=False)


def _read_block(node: Node, problems: list[Problem]) -> Block:
    kind, *labels, body = subtrees(node)
    brace = next(child for child in node.children if isinstance(child, Token) and child.type == "LBRACE")
    if brace.line != node.meta.line:
        problems.append(Problem(position_of(brace), "a block's { belongs on the line of its name"))
    names = tuple(_read_label(label, problems) for label in labels)
    return _fill(Block(source_text(kind), names, position_of(node)), body, problems)


def _read_label(node: Node, problems: list[Problem]) -> str:
    try:
        if any(node.find_data("interpolation")):
            raise ProblemError(position_of(node), "a label cannot be a template; write $${ for a literal ${")
        if node.data == "string":
            return str(evaluate(node))
    except ProblemError as error:
        problems.append(error.problem)
    return source_text(node).strip('"')
