"""A regression's estimates as tables: term by term, with reference rows, and as ratios where the model has such."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mpc_service.contract.kinds import kind_named
from mpc_service.contract.models.cards import Card
from mpc_service.contract.models.fitted import ChiSquareTest, Estimates, FittedModel
from mpc_service.contract.results.summary.formatting import (
    LARGEST_RATIO,
    LEFT_OUT,
    NOT_ESTIMABLE,
    decimals_of,
    error_text,
    fixed,
    is_off_scale,
    p_value_text,
)
from mpc_service.contract.results.summary.scale import Scale
from mpc_service.contract.results.summary.table import INTERVAL, Layout, Line, Row, Table


class Term(NamedTuple):
    """A term of a model, with the names of the coefficients that it has in a result."""

    name: str
    coefficients: list[str]
    column: str  # What the names of a category's coefficients start with.
    reference: str | None
    is_spline: bool  # Also for an interaction with one.
    is_interaction: bool
    is_number: bool


@dataclass(frozen=True)
class Coefficients:
    """The estimates of a fitted regression. `labels` has the true names of last bins."""

    model: FittedModel
    card: Card
    labels: dict[str, str]

    @cached_property
    def scale(self) -> Scale:
        """The scale of the model's effects."""
        return Scale(kind_named(self.model.kind).ratio_name)

    @cached_property
    def classes(self) -> dict[str, Estimates]:
        """The estimates of each class by the start of its rows' names, which is empty unless there are several."""
        return {f"{name}: ": own for name, own in (self.model.classes or {}).items()} or {"": self.model}

    @property
    def has_intervals(self) -> bool:
        """Whether there are standard errors, which gradient descent does not give."""
        return any(estimates.intervals for estimates in self.classes.values())

    @cached_property
    def terms(self) -> list[Term]:
        """The model's terms, without an offset and without levels that no row has."""
        design = self.card.design
        names = design.input_names
        groups = [design.features[index] for index in design.input_groups]
        fitted = next(iter(self.classes.values())).coefficients or {}
        terms = []
        for name, places in design.terms.items():
            first = groups[places[0]]
            is_interaction = bool(first.factors) or ":" in (first.term or "")
            reference = first.reference
            coefficients = [names[place] for place in places if names[place] in fitted]
            if reference is not None:  # Another level takes the place of one that no row has.
                reference = (self.model.references or {}).get(first.column, reference)
                coefficients = [own for own in coefficients if own != f"{first.column}={reference}"]
            is_spline = "rcs(" in name
            is_number = not first.is_indicator and not is_spline
            if coefficients:
                terms.append(Term(name, coefficients, first.column, reference, is_spline, is_interaction, is_number))
        return terms

    @cached_property
    def _without_effect(self) -> set[str]:
        """The coefficients whose exponential is no ratio that anyone should read."""
        bases = [name for term in self.terms if term.is_spline for name in term.coefficients]
        return {*bases, *self.model.separated}

    def table(self) -> Table:
        """Tabulate every coefficient, and lay them out for a paper."""
        rows: list[Row] = []
        labels: dict[str, str] = {}
        columns: dict[str, Any] = {}
        for prefix, estimates in self.classes.items():
            values = {} if estimates.intercept is None else {"intercept": estimates.intercept}
            values |= estimates.coefficients or {}
            ratios = estimates.ratios and estimates.ratios | dict.fromkeys(self._without_effect)
            given = {
                "coefficient": values,
                "std. error": estimates.standard_errors,
                INTERVAL: estimates.intervals,
                "p": estimates.p_values,
                self.scale.ratio_name or "ratio": ratios,
            }
            columns = {title: figures for title, figures in given.items() if figures}
            rows += [(prefix + name, [figures[name] for figures in columns.values()]) for name in values]
            labels |= {prefix + name: prefix + label for name, label in self.labels.items()}
        ratio_name = self.scale.ratio_name
        title = f"Estimated {ratio_name}s and coefficients" if ratio_name else "Estimated coefficients"
        return Table(list(columns), rows, labels=labels, title=title, layout=self._layout())

    def ratios(self) -> Table:
        """Tabulate the ratios with their intervals. A reference level has the ratio 1, and no interval."""
        rows: list[Row] = []
        for prefix, estimates in self.classes.items():
            for term in self.terms:
                if term.reference is not None:
                    rows.append((f"{prefix}{term.column}={term.reference}", [1.0, None, None]))
                for name in term.coefficients:
                    line = self._line(estimates, name, name)
                    p = None if line.value is None else (estimates.p_values or {}).get(name)
                    rows.append((prefix + name, [line.value, line.interval, p]))
        name = self.scale.ratio_name or "ratio"
        return Table([name, INTERVAL, "p"], rows, title=f"{name.capitalize()}s", is_detail=True)

    def effects(self) -> dict[str, str]:
        """Give each coefficient's effect as text, by its label. A spline's basis has none."""
        return {
            prefix + self.labels.get(name, name): self._line(estimates, name, name).texts[0]
            for prefix, estimates in self.classes.items()
            for term in self.terms
            for name in term.coefficients
            if not term.is_spline
        }

    def _layout(self) -> Layout:
        headings = [self.scale.heading(self.has_intervals)]
        if self.has_intervals:
            headings.append("p")
        if self.scale.ratio_name:
            headings.append("Coefficient (SE)" if self.has_intervals else "Coefficient")
        elif self.has_intervals:
            headings.append("SE")
        lines = []
        for prefix, estimates in self.classes.items():
            own = [line for term in self.terms for line in self._term_lines(estimates, term)]
            if estimates.intercept is not None:
                own.append(self._line(estimates, "intercept", "Intercept"))
            lines += [line if line.is_indented else line._replace(label=prefix + line.label) for line in own]
        return Layout(headings, lines, list(self._notes(lines)), self.scale.no_effect)

    def _term_lines(self, estimates: Estimates, term: Term) -> Iterator[Line]:
        labels = {name: self.labels.get(name, name) for name in term.coefficients}
        if term.reference is None and len(labels) == 1:
            yield from (self._line(estimates, name, label) for name, label in labels.items())
            return
        test = self._joint_test(term)
        title = f"{term.column} (spline)" if term.is_spline and not term.is_interaction else term.name
        yield Line(title, ["", p_value_text(test.p)] if test else [])
        if term.reference is not None:
            name = f"{term.column}={term.reference}"
            level = self.labels.get(name, name).removeprefix(f"{term.column}=")
            yield Line(level, [f"{self.scale.no_effect} (reference)"], True, self.scale.no_effect)
        for place, (name, label) in enumerate(labels.items(), 1):
            level = f"basis {place}" if term.is_spline and not term.is_interaction else label
            yield self._line(estimates, name, level.removeprefix(f"{term.column}="))._replace(is_indented=True)

    def _joint_test(self, term: Term) -> ChiSquareTest | None:
        """Give the test that goes beside a term's name. That of a multinomial model is of all classes at once."""
        test = (self.model.terms or {}).get(term.name)
        is_separated = any(name in self.model.separated for name in term.coefficients)
        return test if test and test.df > 1 and not self.model.classes and not is_separated else None

    def _line(self, estimates: Estimates, name: str, label: str) -> Line:
        """Make the line of one coefficient: its effect, any p-value, and then the coefficient or its standard error."""
        if name in self.model.redundant:
            return Line(label, [LEFT_OUT])
        if name in self.model.separated:
            return Line(label, [NOT_ESTIMABLE])
        value = estimates.intercept if name == "intercept" else (estimates.coefficients or {})[name]
        error = (estimates.standard_errors or {}).get(name)
        is_effect = name != "intercept" and name not in self._without_effect
        texts = []
        if self.has_intervals:
            texts.append(p_value_text((estimates.p_values or {}).get(name)) if is_effect else "")
        if self.scale.ratio_name:
            texts.append(error_text(value, error))
        elif self.has_intervals:
            texts.append(fixed(error, decimals_of(error)))
        line = self.scale.line(label, value, (estimates.intervals or {}).get(name), *texts)
        if is_effect:
            return line
        return Line(label, ["", *texts] if self.scale.ratio_name else line.texts)

    def _notes(self, lines: list[Line]) -> Iterator[str]:
        effect = self.scale.ratio_name or "coefficient"
        first_texts = {line.texts[0] for line in lines if line.texts}
        if any(term.is_number for term in self.terms):
            yield f"A number's {effect} is for one unit more of it, or for 1 against 0 if it has only those values."
        if any(map(self._joint_test, self.terms)):
            yield "A p-value beside a term's name is that of the joint test of its coefficients."
        if any(term.is_interaction for term in self.terms):
            what = f"ratio of two {effect}s" if self.scale.ratio_name else "difference between two effects"
            yield (
                f"Beside its main effects, an interaction a:b is the {what}. The line of a alone then holds only where "
                "b is 0 or at its reference level, and likewise that of b."
            )
        if any(term.is_spline for term in self.terms):
            yield "A spline's basis coefficients together describe a curve. None of them is an effect by itself."
        if NOT_ESTIMABLE in first_texts:
            yield "Not estimable: the data are separated there, or nearly so, and give no finite estimate."
        if LEFT_OUT in first_texts:
            yield "Left out: constant, or determined by earlier columns. Such a level acts as a reference too."
        if self.scale.ratio_name and any(line.value and is_off_scale(line.value) for line in lines):
            yield (
                f"A ratio beyond {LARGEST_RATIO:,} or its reciprocal is not printed. If one unit of a number is far "
                "more than its spread, rescale it in the formula, as in I(x*100)."
            )
