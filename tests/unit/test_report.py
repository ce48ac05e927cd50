"""The report of a result or a study says what a reader would take it to say, in each of its forms."""

import base64
import csv
import html
import io
import math
import re
from pathlib import Path
from unittest import mock

import docx
import pytest
from support.cluster import plan_of

from mpc_service.client.display import result_text
from mpc_service.client.finished import Finished
from mpc_service.common.pages import charts
from mpc_service.common.pages.files import write_files
from mpc_service.common.pages.report import plain_html, report_html
from mpc_service.contract.job.schema import Schema
from mpc_service.contract.results import summary
from mpc_service.contract.results.result import FlowStep, Result
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.results.summary import formatting
from mpc_service.contract.results.summary.curves import curves_of
from mpc_service.contract.results.summary.descriptive import flow_table
from mpc_service.contract.results.summary.document import document_of

STORED = Path(__file__).parents[1] / "stored" / "0e0a2c4" / "analyst"
EARLIER = Result.model_validate_json((STORED / "warned" / "result.json").read_bytes())
FORMULA = "=2+<marquee>"
FLAG = {"type": "number", "range": [0, 1], "values": ["0", "1"]}
SCHEMA = Schema(
    rows=500,
    columns={
        **dict.fromkeys(["age", "dose", "day"], {"type": "number", "range": [0, 100]}),  # noqa: RUF024
        **dict.fromkeys(["ill", "rare"], FLAG),
        "ward": {"type": "category", "values": ["a", "b", FORMULA]},
    },
)
SURVIVAL = {"column": "day", "type": "survival", "event": "ill"}


def result_of(job, version="7.7.7", sites=2, **fields):
    """A result with these figures, as if the parties had run the job."""
    plan = plan_of(job, {site: {"data": SCHEMA} for site in ["north", "south", "east", "west"][:sites]})
    entries = [
        own.model_copy(update={"details": own.details | {"version": version}}) for own in EARLIER.receipts.entries
    ]
    receipts = EARLIER.receipts.model_copy(update={"plan": plan.model_dump_json(), "entries": entries})
    return Result(id=plan.id, parties=plan.parties, rows=900, receipts=receipts, **fields)


def fitted(kind, values, error=0.1, **fields):
    values = {"intercept": -1} | values
    return {
        "id": "model-1",
        "kind": kind,
        "intercept": values["intercept"],
        "coefficients": {name: value for name, value in values.items() if name != "intercept"},
        "standard_errors": dict.fromkeys(values, error),
        "intervals": {name: (value - 2 * error, value + 2 * error) for name, value in values.items()},
        "p_values": dict.fromkeys(values, 0.02),
        "ratios": {name: math.exp(value) for name, value in values.items()},
        **fields,
    }


@pytest.fixture(scope="module")
def adjusted():
    job = {
        "formula": 'ill ~ rcs(age, [40, 50, 60]) + C(ward, ref="b") + dose + rare',
        "data": {"holdout": 0, "incomplete": "drop", "where": ["age >= 35"]},
        "model": {"kind": "logistic", "errors": "robust", "contrasts": {"twice": "2*dose"}},
    }
    values = {"age": 0.3, "age'": -0.4, "ward=a": 1, f"ward={FORMULA}": -1, "dose": 0.5, "rare": 21}
    model = fitted(
        "logistic",
        values,
        separated=["rare"],
        terms={"rcs(age)": {"chi2": 20, "df": 2, "p": 5e-5}, "ward": {"chi2": 3, "df": 2, "p": 0.223}},
        contrasts={"twice": {"estimate": 1, "standard_error": 0.2, "interval": (0.6, 1.4), "p": 1e-6}},
    )
    return result_of(job, model=model, warnings=["Mind \x00\x1b\ud800 this."])


def printed(table):
    return [[line.label, *line.texts] for line in table.printed().lines]


def plotted(svg):
    return list(map(html.unescape, re.findall(r">([^<>]+)</text>", svg)))


def word_text(path):
    word = docx.Document(path)
    cells = [cell.text for table in word.tables for row in table.rows for cell in row.cells]
    return [*(own.text for own in [*word.sections[0].header.paragraphs, *word.paragraphs]), *cells]


@pytest.mark.parametrize(
    ("p", "text"),
    [(0.0501, "0.0501"), (0.049996, "0.049996"), (0.05, "0.050"), (0.1234, "0.12"), (0.0, "<0.001"), (1, ">0.99")],
)
def test_a_p_value_is_never_rounded_onto_a_significance_level_or_to_zero(p, text):
    assert formatting.p_value_text(p) == text


@pytest.mark.parametrize(
    ("ratio", "interval", "text"),
    [
        (2.571, (1.949, 3.391), "2.57 (1.95 to 3.39)"),
        (1.00021, (1.00011, 1.00032), "1.00021 (1.00011 to 1.00032)"),
        (1.5, (1.003, 2.24), "1.50 (1.003 to 2.24)"),
        (0.0431, (0.00431, 431.2), "0.043 (0.0043 to 431)"),
        (9.8e39, (1e-7, 1e80), ">10,000 (<0.0001 to >10,000)"),
    ],
)
def test_a_ratio_has_the_digits_that_its_interval_needs(ratio, interval, text):
    assert formatting.ratio_text(ratio, interval) == text


def test_a_table_has_reference_rows_and_no_ratio_that_is_none(adjusted):
    tables = summary.tables_of(adjusted)
    assert printed(tables["coefficients"]) == [
        ["age (spline)", "", "<0.001", ""],
        ["basis 1", "", "", "0.30 (0.10)"],
        ["basis 2", "", "", "-0.40 (0.10)"],
        ["ward", "", "0.22", ""],
        ["b", "1 (reference)", "", ""],
        [FORMULA, "0.37 (0.30 to 0.45)", "0.020", "-1.00 (0.10)"],
        ["a", "2.72 (2.23 to 3.32)", "0.020", "1.00 (0.10)"],
        ["dose", "1.65 (1.35 to 2.01)", "0.020", "0.50 (0.10)"],
        ["rare", "not estimable", "", ""],
        ["Intercept", "", "", "-1.00 (0.10)"],
    ]
    assert printed(tables["contrasts"]) == [["twice: 2*dose", "2.72 (1.82 to 4.06)", "<0.001", "1.00 (0.20)"]]
    finished = Finished(adjusted.model_copy(update={"warnings": []}).model_dump_json().encode(), b"")
    assert list(finished.coefficients) == ["coefficient", "std. error", "low", "high", "p", "odds ratio"]
    for name in ("coefficients", "ratios"):
        ratios = finished.table(name)["odds ratio"]
        assert set(ratios.index[ratios.isna()]) == {"age", "age'", "rare"}
    assert finished.table("ratios").loc["dose"].tolist() == pytest.approx([*map(math.exp, (0.5, 0.3, 0.7)), 0.02])


def test_a_forest_plot_draws_the_ratios_that_its_table_prints(adjusted):
    from matplotlib.figure import Figure

    axes = Figure().subplots()
    with mock.patch.object(charts, "svg", lambda draw, **_: draw(axes)):
        charts.forest(summary.tables_of(adjusted)["coefficients"].layout)
    labels = {text.xy[1]: text.get_text() for text in axes.texts if text.xy[0] == 0}
    dots = {labels[line.get_ydata()[0]]: line.get_xdata()[0] for line in axes.lines if line.get_marker() == "s"}
    assert dots == pytest.approx({"b": 1, "a": math.e, FORMULA: 1 / math.e, "dose": math.exp(0.5)})
    assert axes.get_xscale() == "log" and list(labels.values()) == ["ward", "b", FORMULA, "a", "dose", "rare"]


def test_the_methods_follow_the_plan_and_name_the_version_that_ran(adjusted):
    document = document_of(adjusted)
    for phrase in ("rcs(age, [40, 50, 60])", "age >= 35", "were excluded", "robust (HC0)", "2*dose (twice)"):
        assert phrase in document.chapters[0].methods
    assert "held out" not in document.chapters[0].methods and "mpc-service 7.7.7" in document.methods
    earlier = document_of(EARLIER)
    assert "did not record its version" in earlier.methods and "40% of the rows" in earlier.chapters[0].methods
    cox = result_of({"formula": "Surv(day, ill) ~ age + strata(ward)", "model": {"kind": "cox", "ties": "efron"}})
    assert "Efron's method. The baseline hazard was stratified by ward." in document_of(cox).chapters[0].methods


def methods_of(result):
    return document_of(result).chapters[0].methods


def test_the_methods_claim_no_step_that_came_to_nothing():
    model = {"kind": "logistic", "heterogeneity": "dose"}
    job = {"formula": "ill ~ dose", "data": {"folds": 5}, "model": model}
    text = methods_of(result_of(job, sites=3, model=fitted("logistic", {"dose": 1})))
    assert "too few sites had an estimate" in text and "gave no metrics" in text
    assert "DerSimonian" not in text and "cross-validated" not in text

    pooled = {"term": "dose", "method": "", "estimate": 1, "standard_error": 1, "interval": (-1, 3), "tau2": 0, "i2": 0}
    found = fitted("logistic", {"dose": 1}, heterogeneity=pooled | {"test": {"chi2": 1, "df": 2, "p": 0.6}})
    text = methods_of(result_of(job, sites=4, model=found, metrics={"rows": 900, "folds": 5}))
    assert "Only 3 of the 4 sites" in text and "in 5 random folds" in text

    gated = {"formula": "ill ~ dose", "gate": 0.6, "model": {"kind": "logistic"}}
    text = methods_of(result_of(gated, gate={"limit": 0.6, "passed": False}))
    assert "failed the release gate" in text and "confidence intervals" not in text


@pytest.mark.parametrize("is_tested", [False, True])
def test_the_methods_name_only_the_tests_that_were_made(is_tested):
    def statistic(asked, found, **data):
        job = {"task": "statistics", "data": data, "statistics": {"s": asked | {"by": "rare"}}}
        return methods_of(result_of(job, statistics={"s": {"value": {}, **found}}))

    test = {"chi2": 1, "df": 1, "p": 0.3} if is_tested else None
    log_rank = test and {"chi_square": 1, "freedom": 1, "p_value": 0.3}
    assert ("log-rank" in statistic({"kind": "survival"}, {"log_rank": log_rank}, label=SURVIVAL)) == is_tested

    causes = {"a": {"value": {}, "standard_error": {}, "confidence": {}, "gray": test}}
    label = SURVIVAL | {"event": "ward", "positive": ["a", "b"], "negative": [FORMULA]}
    assert ("Gray" in statistic({"kind": "incidence"}, {"causes": causes}, label=label)) == is_tested

    overall = {"n": 9, "missing": 0, "counts": {}, "percents": {}}
    pearson = test and {"method": "chi-square test", "statistic": 1, "df": 1, "p": 0.3}
    columns = {"ward": {"overall": overall, "groups": {}, "smd": None, "test": pearson}}
    table = {"by": "rare", "n": 9, "groups": {}, "columns": columns}
    assert ("Pearson" in statistic({"kind": "table_one", "columns": ["ward"]}, {"table": table})) == is_tested

    model = fitted("cox", {"age": 1}, proportional_hazards={"GLOBAL": test or {"chi2": None, "df": 1, "p": None}})
    cox = result_of({"formula": "Surv(day, ill) ~ age", "model": {"kind": "cox"}}, model=model)
    assert ("Proportional hazards were checked" in methods_of(cox)) == is_tested


def test_the_methods_say_what_was_done_to_a_number():
    features = {
        "age": {"type": "number", "range": [1, 80], "transform": "log"},
        "dose": {"type": "number", "bins": [10, 20.5]},
    }
    job = {"formula": "ill ~ age + dose", "data": {"features": features}, "model": {"kind": "logistic"}}
    text = methods_of(result_of(job, changes=[{"column": "age", "change": "clamped", "values": 90, "of": 900}]))
    for phrase in ("logarithm was taken of age.", "dose at 10 and 20.5.", "values of age beyond"):
        assert phrase in text


def test_the_methods_say_how_rows_were_weighted_and_classes_ordered():
    data = {"weights": {"propensity": "old ~ dose"}, "derive": {"old": "age > 60"}}
    text = methods_of(result_of({"formula": "day ~ rare", "data": data, "model": {"kind": "linear"}}))
    for phrase in ("old as age > 60", "without an outcome or a treatment", "by weighted least squares"):
        assert phrase in text
    data = {"label": {"column": "ward", "type": "category", "values": ["b", "a", FORMULA]}}
    text = methods_of(result_of({"formula": "ward ~ age", "data": data, "model": {"kind": "ordinal"}}))
    assert f"in the order b < a < {FORMULA}" in text


def test_a_contrast_with_the_intercept_is_not_passed_off_as_a_ratio():
    contrasts = {"at sixty": "intercept + 60*age", "decade": "10*age"}
    job = {"formula": "ill ~ age", "model": {"kind": "logistic", "contrasts": contrasts}}
    found = dict.fromkeys(contrasts, {"estimate": 1, "standard_error": 0.2, "interval": (0.6, 1.4), "p": 0.01})  # noqa: RUF024
    table = summary.tables_of(result_of(job, model=fitted("logistic", {"age": 0.1}, contrasts=found)))["contrasts"]
    assert table.layout.notes == ["With the intercept in it, a contrast gives the odds and no ratio: at sixty."]


def test_a_baseline_table_marks_what_is_hidden():
    def number(mean, missing):
        quartiles = {"median": mean, "lower_quartile": mean and mean - 5, "upper_quartile": mean and mean + 5}
        return {"n": 9, "missing": missing, "mean": mean, "sd": mean and 9.14, **quartiles}

    def category(count):
        return {"n": 40, "missing": 0, "counts": {"a": count}, "percents": {"a": count and 2.5 * count}}

    test = {"method": "Welch's t-test", "statistic": 2, "df": 9, "p": 0.0412}
    columns = {
        "age": {"overall": number(53.54, 12), "groups": {"0": number(50, 0), "1": number(None, None)}, "smd": 0.316},
        "ward": {"overall": category(10), "groups": {"0": category(0), "1": category(None)}, "smd": None},
    }
    table = {"by": "ill", "n": 1200, "groups": {"0": 700, "1": 500}}
    table["columns"] = {"age": columns["age"] | {"test": test}, "ward": columns["ward"] | {"test": None}}
    job = {"task": "statistics", "statistics": {"t": {"kind": "table_one", "columns": ["age", "ward"], "by": "ill"}}}
    found = summary.tables_of(result_of(job, statistics={"t": {"value": 1200, "table": table}}))["statistics.t"]
    assert found.layout.headings == ["Overall (n = 1,200)", "ill=0 (n = 700)", "ill=1 (n = 500)", "SMD", "p"]
    assert printed(found) == [
        ["age", "", "", "", "0.32", "0.041"],
        ["Mean (SD)", "53.5 (9.1)", "50.0 (9.1)", "n/a", "", ""],
        ["Median (Q1 to Q3)", "53.5 (48.5 to 58.5)", "50.0 (45.0 to 55.0)", "n/a", "", ""],
        ["Missing, n", "12", "0", "hidden", "", ""],
        ["ward, n (%)", "", "", "", "n/a", "n/a"],
        ["a", "10 (25.0)", "0 (0.0)", "hidden", "", ""],
    ]
    assert any("need not be 0" in note for note in found.printed().notes)


def test_numbers_at_risk_stand_at_the_times_that_they_were_counted_at():
    times = [0, 3, 11, 19, 23, 38, 41, 59, 64, 99]
    at_risk = {str(time): 1000 - time for time in times}
    statistic = {"value": {str(time): 1 - time / 200 for time in times}, "at_risk": at_risk}
    job = {"task": "statistics", "data": {"label": SURVIVAL}, "statistics": {"s": {"kind": "survival"}}}
    result = result_of(job, statistics={"s": statistic})
    assert [(line[0], line[2]) for line in printed(summary.tables_of(result)["statistics.s"])[1:]] == [
        (f"day {time}", f"{1000 - time:,}") for time in (0, 23, 41, 64, 99)
    ]
    texts = plotted(charts.step_curves(*curves_of(result.statistics["s"], None), "day"))
    assert {"At risk", "23", "977", "99", "901"} <= set(texts)
    assert "997" in plain_html(result.model_copy(update={"receipts": None}), summary.plan_of(result))


def test_a_hidden_step_of_the_flow_is_joined_to_the_next():
    steps = {"offered": 920, "old": 899, "known": None, "complete": 845}
    flow = [FlowStep(step=step, rows=rows) for step, rows in steps.items()]
    assert printed(flow_table(flow)) == [
        ["Rows offered", "", "920"],
        ["old", "21", "899"],
        ["known; complete", "54", "845"],
    ]


def test_a_study_writes_its_failures_warnings_and_tables_in_every_form(adjusted, tmp_path):
    tests = [{"smaller": "earlier", "larger": "-adjusted", "chi2": 7.5, "df": 2, "p": 0.0235}]
    study = StudyResult(
        id="study-1",
        title=f"{FORMULA}\x0b",
        analyses={"adjusted": adjusted},
        failures={"severity": "A class is too small."},
        likelihood_ratio_tests=tests,
    )
    assert write_files(tmp_path, study, made_up=True) == []
    page = (tmp_path / "report.html").read_text()
    for text in (html.unescape(page), "\n".join(word_text(tmp_path / "tables.docx")), result_text(study, made_up=True)):
        for part in ("A class is too small.", "Mind", "(2.23 to 3.32)", "7.50", summary.MADE_UP, FORMULA):
            assert part in text
    assert "<marquee" not in page and "\x1b" not in result_text(study)

    links = re.findall(r'download="([^"]+)" href="data:[^,]+,([^"]+)"', page)
    files = [tmp_path / "tables.docx", *tmp_path.glob("tables/*.csv")]
    assert {name: base64.b64decode(own) for name, own in links} == {path.name: path.read_bytes() for path in files}
    header, line = csv.reader(io.StringIO((tmp_path / "tables/likelihood_ratio_tests.csv").read_text("utf-8-sig")))
    assert dict(zip(header, line, strict=True)) == {
        "name": "'-adjusted against earlier",
        "chi2": "7.5",
        "df": "2",
        "p": "0.0235",
        "data": "made up",
    }


def test_without_python_docx_the_rest_is_written_and_no_earlier_table_stays(adjusted, tmp_path):
    statistics = Finished((STORED / "statistics" / "result.json").read_bytes(), b"")
    with mock.patch("mpc_service.common.pages.report.plots_of", lambda *_: {}):
        write_files(tmp_path, adjusted)
        (tmp_path / "tables/mine.csv").write_text("a")
        with mock.patch.dict("sys.modules", docx=None):
            (notice,) = statistics.save(tmp_path)
            assert "mpc-service-client[word]" in notice and notice in report_html(statistics.result)
    tables = {path.name for path in tmp_path.glob("tables/*.csv") if not path.name.startswith("earlier-")}
    assert {"mine.csv", "statistics.csv"} <= tables and not {"ratios.csv", "coefficients.csv"} & tables
    assert not (tmp_path / "tables.docx").exists()
