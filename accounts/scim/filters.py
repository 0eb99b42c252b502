"""Turns SCIM filters (RFC 7644 §3.4.2.2), as parsed by scim2-models, into database queries."""

import operator
from dataclasses import replace
from datetime import UTC, datetime
from functools import reduce
from typing import Any, TypeAlias

from django.db.models import Exists, F, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Coalesce, Right, StrIndex
from django.db.models.lookups import Exact, GreaterThan
from scim2_models import ScimFilter
from scim2_models import path as syntax
from scim2_models.path import AttributeBinding, AttrPath, CompareOperator, Comparison, FilterNode, Present

from accounts.scim.errors import invalid
from accounts.scim.models import MAX_INDEXED_LENGTH, Membership, Resource, ResourceKind, Term
from accounts.scim.schemas import ENTERPRISE, MODELS, parsing, short_path
from accounts.scim.search_terms import comparable
from llmflow.core.spelling import are_alike, fold

Predicate: TypeAlias = Comparison | Present

MAX_LENGTH = 4096
MAX_DEPTH = 8
MAX_COMPARISONS = 20

NOTHING = Q(pk__in=[])
ORDERINGS = {"eq": "exact", "gt": "gt", "ge": "gte", "lt": "lt", "le": "lte"}
NAMES = {ResourceKind.USER.value: "username", ResourceKind.GROUP.value: "displayname"}
COLUMNS = {"id": "scim_id", "meta.created": "created_at", "meta.lastmodified": "modified_at"}
# For attributes stored as `Membership` rows: the column of the resource that has them, and of each value.
MEMBERSHIP_SIDES = {"members": "group", "groups": "member"}
MEMBERSHIP_COLUMNS = {
    "members.value": "member__scim_id",
    "groups.value": "group__scim_id",
    "groups.display": "group__folded_name",
}


class Search:
    """Finds the resources that match a filter. django-scim2 calls this a filter parser."""

    kinds: tuple[str, ...] = tuple(ResourceKind.values)
    attr_map: dict[Any, str] = {}

    @classmethod
    def search(cls, text: str | None, request: object = None) -> QuerySet[Resource]:
        if not text:
            return Resource.objects.filter(kind__in=cls.kinds)
        if len(text) > MAX_LENGTH:
            raise _invalid_filter(f"A filter is limited to {MAX_LENGTH} characters.")
        with parsing("invalidFilter"):
            tree: FilterNode = ScimFilter(text).ast
            _check_bounds(tree)
            by_kind = [Q(kind=kind) & ResourceFilter(kind, tree, cls.kinds).visit(tree) for kind in cls.kinds]
        return Resource.objects.filter(reduce(operator.or_, by_kind))


class UserSearch(Search):
    kinds = (ResourceKind.USER,)


class GroupSearch(Search):
    kinds = (ResourceKind.GROUP,)


def members_matching(inner: FilterNode) -> Q:
    """The condition on `Membership` for a PATCH of `members[inner]`."""
    _check_bounds(inner)
    whole = syntax.ValuePath(AttrPath("members"), inner)
    with parsing("invalidFilter"):
        outer = ResourceFilter(ResourceKind.GROUP, whole, GroupSearch.kinds)
        return EntryFilter(outer, whole.attr_path).visit(inner)


class BaseFilter(syntax.FilterVisitor[Q]):
    """Builds a `Q` from a filter. `test` never sees `ne` or null, which are rewritten as negations."""

    def test(self, node: Predicate) -> Q:
        raise NotImplementedError

    def visit_logical_expr(self, node: syntax.LogicalExpr) -> Q:
        return reduce(operator.and_ if node.op == "and" else operator.or_, map(self.visit, node.terms))

    def visit_not(self, node: syntax.Not) -> Q:
        return ~self.visit(node.expr)

    def visit_present(self, node: Present) -> Q:
        return self.test(node)

    def visit_comparison(self, node: Comparison) -> Q:
        if node.op == CompareOperator.ne:
            return ~self.visit_comparison(replace(node, op=CompareOperator.eq))
        if node.value is None and node.op != CompareOperator.eq:
            raise _invalid_filter("Only eq and ne compare with null.")
        return ~self.test(Present(node.attr_path)) if node.value is None else self.test(node)


class ResourceFilter(BaseFilter):
    def __init__(self, kind: str, tree: FilterNode, searched: tuple[str, ...]) -> None:
        self.kind = kind
        self._filters = {each: ScimFilter.__class_getitem__(MODELS[each])(tree) for each in searched}

    def bind(self, node: Predicate) -> AttributeBinding | None:
        """The attribute that the node names, or None if only another of the searched kinds has it."""
        bindings = {kind: _resolve(bound, node) for kind, bound in self._filters.items()}
        if not any(bindings.values()):
            raise _invalid_filter(f"There is no attribute {node.attr_path}.")
        return bindings[self.kind]

    def test(self, node: Predicate) -> Q:
        if not (binding := self.bind(node)):
            return NOTHING
        path = short_path(binding.urn)
        if (
            path == NAMES[ResourceKind.USER]
            and isinstance(node, Comparison)
            and node.op == CompareOperator.eq
        ):
            return _user_named(binding, node)
        if column := "folded_name" if path == NAMES[self.kind] else COLUMNS.get(path):
            return _compare(column, binding, node)
        if path == "meta.resourcetype":
            return _compare("kind", binding, node)
        if binding.field_name in MEMBERSHIP_SIDES:
            return _having_membership(binding, _on_membership(binding, node))
        if binding.field_name in ("meta", "schemas"):
            raise _invalid_filter(f"{node.attr_path} cannot be searched.")
        terms = _terms(binding, node)
        if _is_selective(binding, node):
            return Q(pk__in=terms.values("resource"))
        return _any(terms.filter(resource=OuterRef("pk")))

    def visit_value_path(self, node: syntax.ValuePath) -> Q:
        if not (binding := self.bind(Present(node.attr_path))):
            return NOTHING
        entry = EntryFilter(self, node.attr_path)
        condition = entry.visit(node.val_filter)
        if binding.field_name in MEMBERSHIP_SIDES:
            return _having_membership(binding, condition)
        if (candidates := entry.candidates(node.val_filter)) is not None:
            return Q(pk__in=candidates.filter(condition).values("resource"))
        return _any(_terms(binding, Present(node.attr_path)).filter(condition, resource=OuterRef("pk")))


class EntryFilter(BaseFilter):
    """For the filter in the brackets of `emails[…]`, which must match within one entry or one membership."""

    def __init__(self, outer: ResourceFilter, attribute: AttrPath) -> None:
        self._outer, self._attribute = outer, attribute

    def test(self, node: Predicate) -> Q:
        binding = self._bind(node)
        if binding.field_name in MEMBERSHIP_SIDES:
            return _on_membership(binding, node)
        return _any(
            _terms(binding, node).filter(resource=OuterRef("resource"), position=OuterRef("position"))
        )

    def candidates(self, tree: FilterNode) -> QuerySet[Term] | None:
        """The few `Term` rows to start from, if the filter requires a value that the index can find."""
        for node in tree.terms if isinstance(tree, syntax.LogicalExpr) and tree.op == "and" else [tree]:
            if isinstance(node, Comparison) and _is_selective(binding := self._bind(node), node):
                return _terms(binding, node)
        return None

    def _bind(self, node: Predicate) -> AttributeBinding:
        binding = self._outer.bind(Present(replace(self._attribute, sub_attr=node.attr_path.attr)))
        if binding is None or node.attr_path.sub_attr:
            raise _invalid_filter(f"{self._attribute} has no {node.attr_path}.")
        return binding


def _resolve(bound: ScimFilter[Any], node: Predicate) -> AttributeBinding | None:
    """Entra ID names the enterprise extension's attributes without their URN."""
    resolve = bound.resolve if isinstance(node, Present) else bound.resolve_comparison
    path = node.attr_path
    if path.attr.lower() == "manager" and isinstance(node, Comparison):
        path = replace(path, sub_attr=path.sub_attr or "value")
    return resolve(path, strict=False) or resolve(replace(path, uri=path.uri or ENTERPRISE), strict=False)


def _user_named(binding: AttributeBinding, node: Comparison) -> Q:
    """Never a look-alike, since a directory takes whoever it finds for its own user and overwrites them."""
    namesake = Resource.objects.filter(_compare("folded_name", binding, node), kind=ResourceKind.USER).first()
    return (
        Q(pk=namesake.pk)
        if namesake and are_alike(namesake.document["userName"], str(node.value))
        else NOTHING
    )


def _is_selective(binding: AttributeBinding, node: Predicate) -> bool:
    """Whether few resources can be expected to pass, so that the search should start from the index."""
    is_equality = isinstance(node, Comparison) and node.op == CompareOperator.eq and node.value is not None
    return is_equality and binding.target_field_name not in ("active", "primary", "type")


def _terms(binding: AttributeBinding, node: Predicate) -> QuerySet[Term]:
    path = short_path(binding.urn)
    if isinstance(node, Present):
        return Term.objects.filter(Q(path=path) | Q(path__startswith=f"{path}."))
    return Term.objects.filter(_compare("text", binding, node), path=path)


def _any(terms: QuerySet[Term]) -> Q:
    """Without COALESCE, PostgreSQL turns each EXISTS into a join, and takes minutes to plan a few dozen."""
    return Q(Coalesce(Exists(terms), False))


def _having_membership(binding: AttributeBinding, condition: Q) -> Q:
    return Q(pk__in=Membership.objects.filter(condition).values(MEMBERSHIP_SIDES[binding.field_name]))


def _on_membership(binding: AttributeBinding, node: Predicate) -> Q:
    path = short_path(binding.urn)
    if isinstance(node, Present):
        return NOTHING if path == "members.display" else ~NOTHING
    if path == "members.type" and node.op == CompareOperator.eq:
        return Q(member__kind=str(node.value).capitalize())
    if path not in MEMBERSHIP_COLUMNS:
        raise _invalid_filter(f"{path} cannot be searched with {node.op}.")
    return _compare(MEMBERSHIP_COLUMNS[path], binding, node)


def _compare(column: str, binding: AttributeBinding, node: Predicate) -> Q:
    if isinstance(node, Present):
        return ~NOTHING
    value = _operand(binding, node)
    if lookup := ORDERINGS.get(node.op):
        return Q(**{f"{column}__{lookup}": value})
    if not isinstance(value, str):
        raise _invalid_filter(f"{node.attr_path} cannot be searched with {node.op}.")
    # Django's `contains`, `startswith` and `endswith` are avoided, since they ignore case on SQLite.
    if node.op == CompareOperator.ew and value:
        return Q(Exact(Right(F(column), len(value)), value))
    found_at = StrIndex(F(column), Value(value))
    return Q(Exact(found_at, 1) if node.op == CompareOperator.sw else GreaterThan(found_at, 0))


def _operand(binding: AttributeBinding, node: Comparison) -> str | datetime:
    if binding.target_type is datetime:
        moment = syntax.coerce_value(binding, node.value, CompareOperator.eq)
        if not 1 < moment.year < 9999:
            raise _invalid_filter("The date is out of range.")
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    value = syntax.coerce_value(binding, node.value, node.op) if binding.target_type is bool else node.value
    is_user_name = short_path(binding.urn) == NAMES[ResourceKind.USER]
    text = fold(str(value)) if is_user_name else comparable(value, binding.case_exact)
    if len(text) >= MAX_INDEXED_LENGTH:
        raise _invalid_filter(f"A value in a filter must be shorter than {MAX_INDEXED_LENGTH} characters.")
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in text):
        raise _invalid_filter("A value in a filter may not hold a NUL character or half a surrogate pair.")
    return text


def _check_bounds(node: FilterNode, depth: int = 0) -> int:
    """Refuses a filter that is too deep or too long. Returns how many comparisons it makes."""
    if depth > MAX_DEPTH:
        raise _invalid_filter(f"A filter may be nested {MAX_DEPTH} deep at most.")
    match node:
        case syntax.Not(inner) | syntax.ValuePath(_, inner):
            return _check_bounds(inner, depth + 1)
        case syntax.LogicalExpr(_, terms):
            if (tests := sum(_check_bounds(term, depth + 1) for term in terms)) > MAX_COMPARISONS:
                raise _invalid_filter(f"A filter is limited to {MAX_COMPARISONS} comparisons.")
            return tests
    return 1


def _invalid_filter(detail: str) -> Exception:
    return invalid(detail, "invalidFilter")
