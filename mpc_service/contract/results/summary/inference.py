"""Tables of what a regression finds besides its coefficients: tests, contrasts, heterogeneity, balance, imputation."""

import re
from collections.abc import Iterator, Mapping, Sequence

from mpc_service.contract.kinds import KINDS
from mpc_service.contract.models.fitted import Balance, ChiSquareTest, Contrast, FittedModel, Heterogeneity, Imputation
from mpc_service.contract.results.study import LikelihoodRatioTest
from mpc_service.contract.results.summary.formatting import (
    HIDDEN,
    NOT_AVAILABLE,
    NOT_ESTIMABLE,
    Cell,
    decimals_of,
    error_text,
    estimate_text,
    fixed,
    p_value_phrase,
    p_value_text,
    percent_text,
)
from mpc_service.contract.results.summary.scale import Scale
from mpc_service.contract.results.summary.table import INTERVAL, Layout, Line, Row, Table

GOOD_BALANCE = 0.1  # The customary bound on a standardised mean difference.

_NORMAL_QUANTILE = 1.959963984540054  # At 97.5%.
_INTERCEPT = re.compile(r"(?<![^-+*/(\s])intercept(?![^-+*/)\s])")  # As a whole name in a contrast.


def inference_tables(
    model: FittedModel, scale: Scale, definitions: Mapping[str, str], labels: Mapping[str, str]
) -> Iterator[tuple[str, Table]]:
    """Yield each table that the model has figures for, with its name. `definitions` are the job's contrasts."""
    if model.terms:
        is_least_squares = model.kind in KINDS and KINDS[model.kind].is_least_squares
        is_f_test = is_least_squares or model.imputation is not None
        notes = ["Each p-value is that of F, the chi-square over its df."] if is_f_test else []
        table = _tests("Joint Wald tests of the terms", model.terms, notes)
        yield "terms", table._replace(is_detail=all(test.df <= 1 for test in model.terms.values()))
    if model.contrasts:
        yield "contrasts", _contrasts(model.contrasts, scale, definitions)
    if model.thresholds:
        yield "thresholds", _thresholds(model.thresholds)
    if model.proportional_hazards:
        notes = ["A small p-value is evidence that a hazard ratio changes with time. GLOBAL tests all terms at once."]
        if model.time_transform:
            notes.append(f"The transform of time is {model.time_transform!r}, as R's cox.zph names it.")
        yield "proportional_hazards", _tests("Test of proportional hazards", model.proportional_hazards, notes)
    if model.heterogeneity:
        yield "heterogeneity", _heterogeneity(model.heterogeneity, scale)
    if model.balance:
        yield "balance", _balance(model.balance, labels)
    if model.imputation:
        yield "imputation", _imputation(model.imputation, labels)


def likelihood_ratio_table(tests: Sequence[LikelihoodRatioTest]) -> Table:
    """Tabulate the tests between a study's nested analyses."""
    named = {f"{test.larger} against {test.smaller}": test for test in tests}
    note = "A small p-value is evidence that the first analysis fits the same rows better than the second."
    return _tests("Likelihood-ratio tests between nested analyses", named, [note])


def chi_square_phrase(chi2: float | None, df: int, p: float | None) -> str:
    """Write a chi-square test for a sentence."""
    return f"chi-square {fixed(chi2, 2)} on {df} df, {p_value_phrase(p)}"


def _tests(title: str, tests: Mapping[str, ChiSquareTest], notes: list[str]) -> Table:
    rows: list[Row] = [(name, [test.chi2, test.df, test.p]) for name, test in tests.items()]
    lines = [Line(name, [fixed(test.chi2, 2), str(test.df), p_value_text(test.p)]) for name, test in tests.items()]
    return Table(["chi2", "df", "p"], rows, title=title, layout=Layout(["Chi-square", "df", "p"], lines, notes))


def _estimates(contrasts: Mapping[str, Contrast], title: str, layout: Layout) -> Table:
    rows: list[Row] = [
        (name, [own.estimate, own.standard_error, own.interval, own.p]) for name, own in contrasts.items()
    ]
    return Table(["estimate", "std. error", INTERVAL, "p"], rows, title=title, layout=layout)


def _contrasts(contrasts: Mapping[str, Contrast], scale: Scale, definitions: Mapping[str, str]) -> Table:
    lines = []
    for name, own in contrasts.items():
        label = f"{name}: {definitions[name]}" if name in definitions else name
        if own.estimate is None or own.interval is None:
            lines.append(Line(label, [NOT_ESTIMABLE]))
            continue
        texts = [p_value_text(own.p), error_text(own.estimate, own.standard_error)]
        lines.append(scale.line(label, own.estimate, own.interval, *texts))
    headings = [scale.heading(), "p", "Coefficient (SE)"]
    notes = []
    if scale.ratio_name and (levels := [name for name, text in definitions.items() if _INTERCEPT.search(text)]):
        level = scale.ratio_name.removesuffix(" ratio")
        notes.append(f"With the intercept in it, a contrast gives the {level} and no ratio: {', '.join(levels)}.")
    return _estimates(contrasts, "Contrasts", Layout(headings, lines, notes, scale.no_effect))


def _thresholds(thresholds: Mapping[str, Contrast]) -> Table:
    lines = [Line(name, [estimate_text(own.estimate, own.interval)]) for name, own in thresholds.items()]
    note = "A threshold a|b is the log odds of a or lower, where every number is 0 and every category at its reference."
    return _estimates(thresholds, "Thresholds between the classes", Layout(["Threshold (95% CI)"], lines, [note]))


def _heterogeneity(found: Heterogeneity, scale: Scale) -> Table:
    rows: list[Row] = []
    lines = []
    for site, own in (found.sites or {}).items():
        if own is None:
            rows.append((site, [None] * 8))
            lines.append(Line(site, [NOT_AVAILABLE]))
            continue
        margin = _NORMAL_QUANTILE * own.standard_error
        interval = (own.estimate - margin, own.estimate + margin)
        rows.append((site, [own.estimate, own.standard_error, interval, *[None] * 5]))
        lines.append(scale.line(site, own.estimate, interval))

    test = found.test
    pooled: list[Cell] = [found.estimate, found.standard_error, found.interval]
    rows.append(("all sites", [*pooled, found.tau2, found.i2, test.chi2, test.df, test.p]))
    texts = [fixed(found.tau2, decimals_of(found.tau2)), percent_text(found.i2, 0)]
    texts += [f"{fixed(test.chi2, 2)} ({test.df})", p_value_text(test.p)]
    lines.append(scale.line("All sites, random effects", found.estimate, found.interval, *texts))
    notes = [
        f"The method of pooling is that of {found.method}.",
        "Tau² is the variance of the coefficient between sites, and I² the part of their variation that is not chance.",
        "The p-value is that of Cochran's Q, which tests whether the sites differ. With few sites it has little power.",
    ]
    if not found.sites:
        notes.append("No site's own estimate was released.")
    layout = Layout([scale.heading(), "Tau²", "I²", "Q (df)", "p"], lines, notes, scale.no_effect)
    columns = ["estimate", "std. error", INTERVAL, "tau2", "i2", "chi2", "df", "p"]
    return Table(columns, rows, title=f"The effect of {found.term} across sites", layout=layout)


def _balance(balance: Mapping[str, Balance], labels: Mapping[str, str]) -> Table:
    rows: list[Row] = [(name, [own.before, own.after]) for name, own in balance.items()]
    lines = [
        Line(labels.get(name, name), [HIDDEN if value is None else fixed(value, 3) for _, value in own])
        for name, own in balance.items()
    ]
    note = f"Standardised mean differences between the groups. Within {GOOD_BALANCE} of 0 is usually taken as balanced."
    layout = Layout(["Before weighting", "After weighting"], lines, [note])
    return Table(["before", "after"], rows, labels=labels, title="Balance of the covariates", layout=layout)


def _imputation(imputation: Imputation, labels: Mapping[str, str]) -> Table:
    rows: list[Row] = []
    lines = []
    for name, share in imputation.missing_information.items():
        freedom = imputation.degrees_of_freedom.get(name)
        rows.append((name, [share, freedom]))
        is_large = freedom is not None and freedom > 10_000
        lines.append(Line(labels.get(name, name), [percent_text(share), ">10,000" if is_large else fixed(freedom, 0)]))
    notes = [
        f"There were {imputation.imputations} imputations, by {imputation.method}.",
        "The missing information is the part of a coefficient's variance that is due to the missing values.",
    ]
    layout = Layout(["Missing information", "df"], lines, notes)
    return Table(["missing information", "df"], rows, labels=labels, title="Multiple imputation", layout=layout)
