"""Compiles a Wilkinson formula to a label, features, interactions and the derived columns that those need.

A term that is no plain column becomes a derived column under its own text, so a model's inputs are ordinary features.
A spline is one such column for each of its terms. An interaction of two main effects is one of `data.interactions`.
Any other, of three factors or without a main effect, is multiplied out into derived columns, coded as R codes it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mpc_service.contract import limits
from mpc_service.contract.errors import required
from mpc_service.contract.job.declarations import NO_TERM, PARTY
from mpc_service.contract.job.design import level_name
from mpc_service.contract.job.expressions.compiler import KNOTS, Definitions, compile_expression, rising_numbers
from mpc_service.contract.job.expressions.syntax import TEXT_CHARACTERS, Node, Source, literal, quoted
from mpc_service.contract.levels import Level, fold

TERMS = 500  # The terms of a formula, once its products are multiplied out.
ORDER = 4  # The factors of one interaction.
PRODUCTS = 200  # The derived columns that its interactions are multiplied out into.

Spec = dict[str, Any]  # A part of a feature's declaration.
# Given a column and what the formula says of it, lists its levels with the reference first. A number has None.
Levels = Callable[[str, Spec], Sequence[Level] | None]


@dataclass
class CompiledFormula:
    """What a formula stands for. Every name in it is that of a raw column, of `data.derive`, or of `derived`.

    Attributes:
        label: The label's column, which for `Surv` is the time.
        event: For `Surv`, the column of events.
        start: For `Surv` with three arguments, the column of starts.
        features: In order, each with what the formula says of its declaration. That of a bare column is empty.
        interactions: The pairs of features whose products are inputs.
        derived: The expression of each column that the formula adds.
        terms: The term that a feature belongs to, where that is not the feature's own name.
        levels: The levels of each category in an interaction that was multiplied out.
        strata: The columns in `strata()`.
        offset: The column in `offset()`.
    """

    label: str = ""
    event: str | None = None
    start: str | None = None
    features: dict[str, Spec] = field(default_factory=dict)
    interactions: list[tuple[str, str]] = field(default_factory=list)
    derived: dict[str, str] = field(default_factory=dict)
    terms: dict[str, str] = field(default_factory=dict)
    levels: dict[str, list[Level]] = field(default_factory=dict)
    strata: list[str] = field(default_factory=list)
    offset: str | None = None


def compile_formula(source: Source, definitions: Definitions, levels: Levels | None) -> CompiledFormula:
    """Compile a formula, given the job's derived columns, or raise a `JobError` that points at what is wrong.

    Without `levels`, the interactions that must be multiplied out are left out.
    """
    return _Compiler(source, definitions, levels).compiled()


class _Factor(NamedTuple):
    """A column as one term uses it."""

    name: str
    spec: tuple[tuple[str, Any], ...] = ()
    knots: tuple[float, ...] = ()

    @property
    def term(self) -> str:
        return f"rcs({self.name})" if self.knots else self.name


_Term = tuple[_Factor, ...]


class _Compiler:
    """Compiles one formula."""

    def __init__(self, source: Source, definitions: Definitions, levels: Levels | None) -> None:
        self._source = source
        self._definitions = definitions
        self._levels = levels
        self._result = CompiledFormula()
        self._factors: dict[str, _Factor] = {}
        self._nodes: dict[_Factor, Node] = {}
        self._products = 0

    def compiled(self) -> CompiledFormula:
        left, right = self._source.formula().children
        self._response(left)
        terms = sorted(self._terms(right, is_top=True), key=len)
        present = {frozenset(term) for term in terms}
        for term in terms:
            if len(term) == 1:
                self._main_effect(term[0])
            elif len(term) == 2 and all(frozenset([factor]) in present for factor in term):
                self._result.interactions += itertools.product(self._columns(term[0]), self._columns(term[1]))
            elif self._levels:
                self._multiply_out(term, present)
        if not terms:
            self._stand_in(right)
        if len(self._result.interactions) > limits.INTERACTIONS:
            raise self._source.error(right, f"a job has at most {limits.INTERACTIONS} interactions; use fewer")
        return self._result

    def _stand_in(self, node: Node) -> None:
        """Give a model without terms one input all the same: a level (other) that no row has, which results hide."""
        name = self._derive(node, NO_TERM, f"is_missing({PARTY}) and false")
        self._result.features[name] = {"type": "category", "values": [0], "other": True}

    def _response(self, node: Node) -> None:
        result = self._result
        if node.kind != "call" or node.value != "Surv":
            result.label = self._column(node)
            return
        if len(node.children) not in (2, 3):
            raise self._source.error(node, "write this as Surv(time, event) or Surv(start, stop, event)")
        *starts, result.label, result.event = map(self._column, node.children)
        result.start = starts[0] if starts else None

    def _terms(self, node: Node, is_top: bool = False) -> list[_Term]:
        """Multiply a part of the right side out into its terms. Only at the top may one be 1, an offset or strata."""
        operators = set(node.value) if node.kind == "chain" else {node.value} if node.kind == "prefix" else set()
        if node.kind == "brackets":
            return self._terms(node.children[0], is_top)
        if "-" in operators or (node.kind == "number" and node.value == 0):
            message = "no term can be taken away, the intercept neither; list the terms that you want, and put"
            raise self._source.error(node, f"{message} arithmetic in I()")
        if operators == {"+"}:
            return self._distinct(node, [term for child in node.children for term in self._terms(child, is_top)])
        if operators in ({"*"}, {":"}):
            terms = self._terms(node.children[0])
            for child in node.children[1:]:
                others = self._terms(child)
                products = [tuple(dict.fromkeys(left + right)) for right in others for left in terms]
                terms = self._distinct(node, terms + others + products if operators == {"*"} else products)
            return terms
        if operators:
            raise self._source.error(node, "terms are joined by +, * and : alone; put arithmetic or a test in I()")
        if is_top and node.kind == "number" and node.value == 1:
            return []
        if node.kind == "call" and node.value in ("offset", "strata", "Surv"):
            self._role(node, is_top)
            return []
        return [(self._factor(node),)]

    def _distinct(self, node: Node, terms: list[_Term]) -> list[_Term]:
        distinct: dict[frozenset[_Factor], _Term] = {}
        for term in terms:
            distinct.setdefault(frozenset(term), term)
        if len(distinct) > TERMS or any(len(term) > ORDER for term in terms):
            raise self._source.error(node, f"a formula has at most {TERMS} terms, of {ORDER} factors each; use fewer")
        return list(distinct.values())

    def _role(self, node: Node, is_top: bool) -> None:
        """Take the columns of an offset or of strata."""
        result = self._result
        if node.value == "Surv" or not is_top:
            where = "before the ~" if node.value == "Surv" else "by itself, and in no interaction"
            raise self._source.error(node, f"{node.value}() stands {where}; move it")
        if node.value == "strata" and node.children and result.event:
            result.strata = list(
                {fold(name): name for name in [*result.strata, *map(self._column, node.children)]}.values()
            )
        elif node.value == "strata":
            raise self._source.error(node, "strata(x) names a column, and needs Surv(time, event) as the label")
        elif result.offset or len(node.children) != 1:
            raise self._source.error(node, "a formula has one offset(x); add several up within it")
        else:
            result.offset = self._column(node.children[0])

    def _factor(self, node: Node) -> _Factor:
        function = node.value if node.kind == "call" else None
        if function == "C":
            factor = self._category(node)
        elif function in ("cut", "rcs"):
            what, counts = ("edges", range(1, limits.LEVELS + 1)) if function == "cut" else ("knots", KNOTS)
            if len(node.children) != 2:
                raise self._source.error(node, f"write this as {function}(x, [{what}])")
            numbers = tuple(rising_numbers(self._source, node.children[1], counts, what))
            factor = _Factor(self._column(node.children[0]), (("type", "number"),), numbers)
            if function == "cut":
                factor = _Factor(factor.name, (*factor.spec, ("bins", numbers)))
        elif node.kind in ("name", "call"):
            factor = _Factor(self._column(node))
        else:
            raise self._source.error(node, "this is no term; write a column's name bare, or in `backticks`")

        result = self._result
        if fold(factor.name) in [fold(name) for name in (result.label, result.event, result.start) if name]:
            raise self._source.error(node, f"{factor.name!r} is the label, and cannot be a term too; remove it")
        known = self._factors.setdefault(fold(factor.name), factor)
        if known[1:] != factor[1:]:
            message = f"{factor.name!r} is used in two forms; write it the same way each time, or one of them as"
            raise self._source.error(node, f"{message} I({factor.name}). A spline has the linear term already")
        self._nodes.setdefault(known, node)
        return known

    def _category(self, node: Node) -> _Factor:
        spec: Spec = {"type": "category"}
        for option in node.children[1:]:
            is_reference = option.kind == "keyword" and option.value == "ref" and "reference" not in spec
            spec["reference"] = literal(option.children[0]) if is_reference else None
            if spec["reference"] is None:
                raise self._source.error(option, 'write this as C(x, ref=4) or C(x, ref="text")')
        if not node.children:
            raise self._source.error(node, "name a column in C(x)")
        return _Factor(self._column(node.children[0]), tuple(spec.items()))

    def _column(self, node: Node) -> str:
        """Name the column that a node stands for. Anything but a name is derived, under its own text."""
        if node.kind == "name":
            return str(node.value).strip()
        text = self._source.written(node)
        # Compiled in place first, so that an error points into the formula.
        compile_expression(self._source, self._definitions, node)
        return self._derive(node, " ".join(text.split()), text)

    def _derive(self, node: Node, name: str, text: str) -> str:
        if len(name) > TEXT_CHARACTERS or len(text) > limits.FORMULA_CHARACTERS:
            raise self._source.error(node, "this is too long to name a coefficient; give it a name under data.derive")
        name = next((known for known in self._result.derived if fold(known) == fold(name)), name)
        self._result.derived.setdefault(name, text)
        return name

    def _spline_terms(self, factor: _Factor) -> dict[str, str]:
        """Give the expressions of a spline's non-linear terms. Their names have primes, as Harrell's do."""
        knots = list(factor.knots)
        terms = range(1, len(knots) - 1)
        return {factor.name + "'" * term: f"rcs({quoted(factor.name)}, {knots}, {term})" for term in terms}

    def _columns(self, factor: _Factor) -> list[str]:
        return [factor.name, *self._spline_terms(factor)]

    def _main_effect(self, factor: _Factor) -> None:
        result = self._result
        result.features[factor.name] = {key: list(own) if key == "bins" else own for key, own in factor.spec}
        for name, text in self._spline_terms(factor).items():
            result.features[self._derive(self._nodes[factor], name, text)] = {"type": "number"}
        if factor.knots:
            result.terms |= dict.fromkeys(self._columns(factor), factor.term)

    def _multiply_out(self, term: _Term, present: set[frozenset[_Factor]]) -> None:
        """A category has no column for its reference level if the term without that category is in the model."""
        node = self._nodes[term[-1]]
        sides = [self._coded(factor, frozenset(term) - {factor} in present) for factor in term]
        self._products += math.prod(map(len, sides))
        if self._products > PRODUCTS:
            raise self._source.error(node, f"these interactions have over {PRODUCTS} columns; use fewer levels")
        for parts in itertools.product(*(side.items() for side in sides)):
            names, texts = zip(*parts, strict=True)
            name = self._derive(node, ":".join(names), " * ".join(texts))
            self._result.features[name] = {"type": "number"}
            self._result.terms[name] = ":".join(factor.term for factor in term)

    def _coded(self, factor: _Factor, has_reference: bool) -> dict[str, str]:
        """Give the name and the expression of each column that a factor brings to a product."""
        node = self._nodes[factor]
        spec = dict(factor.spec)
        if "bins" in spec:
            raise self._source.error(node, "cut() interacts with one other term, beside both main effects; write a*b")
        column = quoted(factor.name)
        levels = None if spec.get("type") == "number" else required(self._levels)(factor.name, spec)
        if levels is None:
            return {factor.name: column} | self._spline_terms(factor)
        self._result.levels[factor.name] = list(levels)
        written = list(map(_written, levels))
        return {
            f"{factor.name}={level_name(level)}": f"indicator({column}, [{own}], [{', '.join(written)}])"
            for level, own in list(zip(levels, written, strict=True))[has_reference:]
        }


def _written(level: Level) -> str:
    """Write a level as a literal of an expression."""
    if not isinstance(level, str):
        return str(level).lower()
    return f'"{level.replace(chr(34), 2 * chr(34))}"'
