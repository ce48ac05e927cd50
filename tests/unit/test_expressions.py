"""The language of expressions: its meaning at an owner and in ONNX, its ranges, and what it refuses."""

import random
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from onnx import TensorProto
from support.oracles import run_onnx

from mpc_service.common.reading.cells import Cells
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.expressions.compiler import FUNCTIONS, compile_definitions, compile_expression
from mpc_service.contract.job.expressions.intervals import range_of, values_of
from mpc_service.contract.job.expressions.syntax import Source
from mpc_service.contract.job.formulas import compile_formula
from mpc_service.contract.job.resolved import ResolvedJob
from mpc_service.contract.models.onnx.export_expressions import ExpressionGraph
from mpc_service.contract.models.onnx.export_layers import Graph
from parties.data.derivation import Derivation

NAN = np.nan
COLUMNS = {
    "x": [-2.5, 0, 1000, NAN, 4, -9],  # -9 is its code for a missing value.
    "y": [1, 0, NAN, 2, 0, 1],
    "a b": [1, 2, 3, 4, 5, 6],
    "ward": ["ICU", "east", "icu 2", "", "Östra", "NA"],
    "from": ["2020-02-28", "1999-12-31", "2100-02-28", "", "2024-01-31 10:30", "2000-02-28T01:00"],
    "to": ["2020-03-01", "2000-01-01", "2100-03-01", "2020-01-01", "2023-01-31", "2000-03-01"],
}
# Each expression with its values, and then the rows in which it is undefined, if there are any.
MEANINGS = {
    "-x^2 + 2 * (`A b` - 1) / 4": ([-6.25, 0.5, -999999, NAN, -14, NAN],),
    "x / y": ([-2.5, NAN, NAN, NAN, NAN, NAN], 1, 4),
    "y ** -1 + y ^ 0": ([2, NAN, NAN, 1.5, NAN, 2], 1, 4),
    "log10(x)": ([NAN, NAN, 3, NAN, 0.602059991328, NAN], 0, 1),
    "floor(log10(x)) + log2(4 * x / x) + log(exp(1))": ([NAN, NAN, 6, NAN, 3, NAN], 0, 1),
    "sqrt(x) + x ^ 0.5": ([NAN, 0, 2 * 1000**0.5, NAN, 4, NAN], 0),
    "ifelse(x > 0, log(x), -1)": ([-1, -1, np.log(1000), NAN, np.log(4), NAN],),
    "min(exp(x) * exp(x), 7)": ([np.exp(-5), 1, 7, NAN, 7, NAN],),
    "abs(x) + ceil(x) + round(x)": ([-1.5, 0, 3000, NAN, 12, NAN],),
    "max(x, y, 0.5)": ([1, 0.5, NAN, NAN, 4, NAN],),
    "coalesce(x, y, 3)": ([-2.5, 0, 1000, 2, 4, 1],),
    "ifelse(y == 0, null, y)": ([1, NAN, NAN, 2, NAN, 1],),
    "x > 0 and y > 1": ([0, 0, NAN, NAN, 0, 0],),
    "x > 0 or y > 1": ([0, 0, 1, 1, 1, NAN],),
    "not x >= 0": ([1, 0, 0, NAN, 0, NAN],),
    "-3 < x <= 0": ([1, 1, 0, NAN, 0, NAN],),
    "x != y": ([1, 0, NAN, NAN, 1, NAN],),
    "x in [-2.5, 4.0]": ([1, 0, 0, NAN, 1, NAN],),
    "y + 1 not in [1, 3]": ([1, 0, NAN, 0, 0, 1],),
    "y == true": ([1, 0, NAN, 0, 0, 1],),
    "is_missing(x) + 2 * is_missing(1 / y) + 4 * is_missing(ward)": ([0, 2, 2, 5, 2, 5],),
    "'icu' == ward": ([1, 0, 0, NAN, 0, NAN],),
    'startswith(ward, ["Icu", "ö"])': ([1, 0, 1, NAN, 1, NAN],),
    "indicator(y, [1], [0, 1])": ([1, 0, NAN, NAN, 0, 1], 3),
    'ifelse(x > 0, "high", ifelse(y == 1, "low", "NA")) == "LOW"': ([1, NAN, 0, NAN, 0, NAN],),
    "days(from, to)": ([2, 1, 1, NAN, -365, 2],),
    'days("2020-01-01", to) * (from <= "2020-02-28") + year(to)': ([2080, -5305, 2100, NAN, 2023, -5245],),
    # By Harrell's formula for the knots 0, 2 and 5: (x^3 - (x - 2)^3 5/3 + (x - 5)^3 2/3) / 25, each cube cut off at 0.
    "rcs(x, [0, 2, 5], 1)": ([0, 0, 1197.2, NAN, (64 - 8 * 5 / 3) / 25, NAN],),
}


def job_deriving(texts):
    names = [f"d{place}" for place in range(len(texts))]
    data = {
        "derive": dict(zip(names, texts, strict=True)),
        "operands": {"x": {"missing": [-9]}, "ward": {"type": "text"}},
        "features": {name: {"type": "number", "range": [0, 1]} for name in names},
    }
    return ResolvedJob.model_validate({"data": data})


def at_owner(data, expression, columns=COLUMNS):
    rows = len(columns["x"])

    def cells(name):
        return Cells.of(pa.array(columns[name.lower()], from_pandas=True), np.arange(rows))

    def on_fault(*_):
        raise AssertionError("no cell is at fault")

    return Derivation(data, cells, rows, lambda _: np.ones(rows, bool), on_fault, set()).evaluate(expression)


def in_onnx(job, columns=COLUMNS):
    graph = Graph()
    expressions = ExpressionGraph(graph, job)
    for name in job.data.derive:
        graph.output(name, expressions.numbers(name), TensorProto.DOUBLE, [1])
    outputs = run_onnx(graph.model("test").SerializeToString(), columns | {"A b": columns.get("a b")})
    return [values[:, 0] for values in outputs.values()]


def test_an_expression_means_the_same_at_an_owner_and_in_onnx():
    job = job_deriving(MEANINGS)
    for (text, (wanted, *undefined)), expression, exported in zip(
        MEANINGS.items(), job.data.expressions, in_onnx(job), strict=True
    ):
        values, is_undefined = at_owner(job.data, expression)
        np.testing.assert_allclose(values, wanted, rtol=1e-11, err_msg=text)
        np.testing.assert_allclose(exported, wanted, rtol=1e-11, err_msg=text)
        assert np.flatnonzero(is_undefined).tolist() == undefined, text
        assert expression.is_partial or not undefined, text


def test_days_are_counted_as_pandas_counts_them():
    dates = pd.Series(pd.date_range("1890-01-01", "2110-01-01", freq="97D"))
    job = job_deriving(['days("1970-01-01", x)'])
    values, _ = at_owner(job.data, job.data.expressions[0], {"x": dates.dt.strftime("%Y-%m-%d").tolist()})
    assert values.tolist() == (dates - pd.Timestamp("1970-01-01")).dt.days.tolist()


def random_number(draw, depth):
    if not depth:
        return draw.choice(["x", "y", "x", "2", "0.5", "-3"])
    forms = ["({} + {})", "({} - {})", "({} * {})", "({} / {})", "abs({})", "({})^2", "({})^3", "({})^-1", "sqrt({})"]
    forms += ["exp({})", "floor({})", "round({})", "min({}, {})", "ifelse({} < {}, {}, {})", "coalesce({}, {})"]
    forms += ["({} >= {})", "rcs({}, [-1, 0, 2, 3], 2)"]
    return draw.choice(forms).format(*(random_number(draw, draw.randrange(depth)) for _ in range(4)))


def test_inferred_ranges_and_values_hold_all_that_random_expressions_give():
    draw = random.Random(0)
    x, y = np.meshgrid(np.linspace(-4, 3, 29), np.linspace(0.5, 2, 7))
    columns = {"x": x.ravel(), "y": y.ravel()}
    ranges = {"x": (-4, 3), "y": (0.5, 2)}.get
    data = job_deriving(["x"]).data
    bounded = 0
    for _ in range(150):
        text = f"ifelse(y > 0, {random_number(draw, 3)}, null)"
        try:
            expression = compile_expression(Source("key", text))
        except JobError:  # Its constants alone are undefined.
            continue
        values, _ = at_owner(data, expression, columns)
        values = values[~np.isnan(values)]
        if bounds := range_of(expression, ranges):
            bounded += 1
            assert ((values >= bounds[0]) & (values <= bounds[1])).all(), text
        assert set(values) <= set(values_of(expression, ranges) or values), text
    assert bounded > 70
    assert range_of(compile_expression(Source("key", "(x - 1)^2 / y")), ranges) == (0, 50)
    assert range_of(compile_expression(Source("key", "y / x")), ranges) is None


REFUSED = {
    "age +": "ends too early",
    "age = 3": "compare with == [character 5: age >>=<< 3]",
    "a > 1 & b > 1": "write and",
    "body height": "`backticks` [character 6: body >>height<<]",
    "sqr(age)": "no function 'sqr' (did you mean 'sqrt'?)",
    "log(age, 2)": "write this as log(x)",
    "age and sex == 1": "must be true or false; compare it with something, as in x == 1 [character 1: >>age<< and",
    "'age' > 3": "this is a text",
    "age / (1 - 1)": "divides by zero",
    "age == null": "is_missing()",
    "age + 1 == 'old'": "cannot be compared with a text",
    "ifelse(age > 1, 'old', 2)": "must all be numbers",
    "ifelse(age > 1, 'old', 'young') == 'odl'": "is never 'odl'",
    "days(left, '2020-02-30')": "a date in quotes",
    "1 + 1": "reads no column",
    "__import__('os').system('true')": "'.' cannot stand here",
    "__import__('os')": "no function '__import__'",
    "age.__class__.__mro__[1]": "nothing can be indexed",
    "age.__reduce__()": "no function",
    "(lambda: age)()": "cannot stand here",
    "[x for x in age]": "cannot stand here",
    "f'{age}'": "cannot stand here",
    "age + 9**9**9**9": "an exponent is a fixed number",
    "age + ((1e9^10)^10)^10": "undefined, or above 1e+100",
    "2 ^ age": "an exponent is a fixed number",
    "age + 1e999": "a number is at most",
    "age + " + "0" * 3000: "a number is at most",
    "'a' * 1000000000 == age": "this is a text",
    "age == '" + "a" * 201 + "'": "at most 200 characters",
    "age\x00": "invisible character",
    "age == '\u202e'": "invisible character",
    "(" * 1500 + "age" + ")" * 1500: "nested more than 40 deep",
    "-" * 3000 + "age": "nested more than 40 deep",
    "+".join(["a"] * 1900): "at most 500 parts",
    "a" + " " * 4000: "longer than 4,000",
}


def test_a_wrong_or_hostile_expression_is_refused_with_its_cause():
    for text, cause in REFUSED.items():
        with pytest.raises(JobError) as refusal:
            compile_expression(Source("data.derive.z", text))
        assert cause in str(refusal.value), text[:50]
        assert str(refusal.value).startswith("data.derive.z: ")
        assert len(str(refusal.value)) < 500


def test_derived_columns_that_use_each_other_neither_explode_nor_loop():
    def doubling(count):
        return tuple((f"d{place + 1}", f"d{place} * d{place}") for place in range(count))

    assert len(compile_definitions(doubling(15))["d15"].steps) == 16
    with pytest.raises(JobError, match="nested 40 deep"):
        compile_definitions(doubling(400))
    with pytest.raises(JobError, match="derived from itself"):
        compile_definitions((("a", "b + 1"), ("B", "x + A")))
    wide = ("wide", " + ".join(f"x{place}" for place in range(200)))
    with pytest.raises(JobError, match="operations in all"):
        compile_definitions((wide, *((f"d{place}", "wide + 1") for place in range(30))))


def test_fuzzed_texts_compile_or_get_one_printable_line():
    draw = random.Random(1)
    pieces = [
        *"()[],~:+-*/^<>=`'\".\\\n\t%é\ud800",
        "**",
        "==",
        " and ",
        " or ",
        "not ",
        " in ",
        "null",
        "true",
        "1e308",
    ]
    pieces += ["0", "x", "`a b`", "'t'", "[1,2,3]", "ref=", "'2020-01-01'", "C(", "cut(", "offset(", "strata(", "Surv("]
    pieces += [f"{name}(" for name in FUNCTIONS]
    formulas = [
        "Surv(s, t, e) ~ a*C(b, ref=1):c + strata(d)",
        "y > 0 ~ rcs(x, [1,2,3]):g + cut(z, [1]) + offset(log(t))",
    ]
    seeds = [*MEANINGS, *formulas * 8, *(f"y ~ I({text})" for text in MEANINGS)]
    compiled = 0
    for _ in range(2500):
        text = draw.choice(seeds)
        for _ in range(draw.randint(1, 2)):
            place = draw.randrange(len(text) + 1)
            text = text[:place] + draw.choice(["", *pieces]) + text[place + draw.choice([0, 0, 1, 3]) :]
        try:
            if "~" in text:
                formula = compile_formula(Source("formula", text), (), lambda name, spec: [1, 'a"b'] if spec else None)
                compile_definitions(tuple(formula.derived.items()))
            else:
                expression = compile_expression(Source("key", text))
                range_of(expression, lambda _: (-1, 2))
                values_of(expression, lambda _: None)
            compiled += 1
        except JobError as error:
            assert str(error).isprintable(), ascii(text)
    assert 100 < compiled < 1500


@pytest.mark.slow
def test_the_parser_is_imported_only_when_a_job_needs_it():
    code = "import sys, mpc_service.contract.validation.plans; sys.exit('lark' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
