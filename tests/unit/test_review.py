"""The owner's review: what it doubts, the options that settle that, and what reaches the analyst."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import released
from support.cluster import enrol_with_data, plan_of
from support.files import cells_of, read
from support.oracles import job, statistics
from support.programs import call, shared_fork_server
from typer.testing import CliRunner

from mpc_service import Client
from mpc_service.client.local_reading import LocalReading
from mpc_service.common.drafting import Choices, Drafter
from mpc_service.common.home import Home
from mpc_service.common.reading.doubts import review
from mpc_service.contract.errors import InputError
from mpc_service.contract.validation.draft import Job, parse_job
from mpc_service.contract.validation.signed_jobs import departure
from mpc_service.contract.wire.views import Dataset
from parties.cli import data as data_commands
from parties.data.draft import draft_table
from parties.node.vault import Vault

ROWS = 120
_RANDOM = np.random.default_rng(0)
WEIGHTS = _RANDOM.normal(75, 12, ROWS).round(1)
LABEL = _RANDOM.integers(2, size=ROWS)
SERIALS = 1_000_000 + _RANDOM.choice(5_000_000, ROWS, replace=False)


def but(values, *replacements):
    return [*replacements, *values[len(replacements) :]]


def reviewed(folder, columns, **settings):
    """The cells, the schema and the doubts of a table with these columns, each repeated to fill it, and a label."""
    table = pd.DataFrame({name: (list(values) * ROWS)[:ROWS] for name, values in columns.items()})
    source = read(folder, table.assign(y=table.get("y", LABEL)).to_csv(index=False), separator=",", **settings)
    return source, *draft_table(source)


def planned(spec, north, south=None):
    return plan_of(spec, {"north": {"data": north}, "south": {"data": south or north}})


def drafted(schemas, label="y", **choices):
    text = Drafter(Dataset(name="data", parties=schemas), label).text(Choices(label, **choices))
    return parse_job(text.encode(), False)


DOUBTFUL = {
    "codes": ("a", range(1, 7), "codes", "--type a=category"),
    "many codes, by their name": ("race", range(1, 30), "codes", "--type race=category"),
    "an ID of any name": ("a", SERIALS, "id", "--type a=id"),
    "an ID on several rows": ("a", np.repeat(SERIALS, 3), "id", "--type a=id"),
    "a rising ID": ("a", np.cumsum(SERIALS % 50 + 1), "id", "--type a=id"),
    "999": ("a", but(WEIGHTS, 999), "missing_code", "--missing a=999"),
    "7 and 9 beside 1 and 2": ("visits", [1, 2, 1, 2, 7, 9], "missing_code", "--missing visits=7 --missing visits=9"),
    "-1": ("a", but(WEIGHTS - WEIGHTS.min(), -1), "missing_code", "--missing a=-1"),
    "0 for a weight": ("a", but(WEIGHTS, 0, 0), "missing_code", "--missing a=0"),
    "a word": ("a", but(WEIGHTS, "not weighed"), "text", "--missing 'a=not weighed'"),
    "many words": ("a", but(WEIGHTS, *"pqrst"), "mixed", "--type a=number"),
    "limits": ("a", ["<1.5", "<1.5", "<1.5", 2.5, ">60"], "detection_limits", "--detection-limits a=limit"),
    "currencies": ("a", ["$5", "€6"], "mixed", "--type a=number"),
    "percentages without their sign": ("a", ["12%", "15%", "20"], "mixed", "--type a=number"),
    "zeros": ("a", ["01", "1", "x"], "spellings", "--type a=code"),
    "genotypes": ("a", ["AA", "Aa", "aa"], "spellings", "--map FILE"),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_doubt_is_published_without_values_and_its_option_settles_it(tmp_path, case):
    name, values, kind, option = DOUBTFUL[case]
    _, schema, doubts = reviewed(tmp_path, {name: values})
    assert kind in schema.columns[name].doubts
    assert option in "\n".join(review(doubts))

    words = shlex.split(option)
    settings = {words[0].removeprefix("--").replace("-", "_"): words[1::2]}
    if "map" in settings:
        settings = {"map": {"a": {"codes": {"AA": "two", "Aa": "one", "aa": "none"}}}}
    _, settled, _ = reviewed(tmp_path, {name: values}, **settings)
    assert kind not in settled.columns[name].doubts
    if case == "genotypes":
        assert settled.columns[name].values == ["none", "one", "two"]


def test_ordinary_columns_raise_no_doubt(tmp_path):
    columns = {
        "weight": WEIGHTS,
        "age": range(60, 100),
        "change": range(-20, 21),
        "num_visits": range(10),
        "gain": [0, 0, 0, *range(150, 90_000, 2000)],
        "income": _RANDOM.lognormal(10.5, 1, ROWS).round(),
        "readmitted": ["<30", ">30", "NO"],
        "share": ["<10%", "10-20%", "20-30%", "50%"],
        "test": ["+", "-"],
        "name of ward": ["east wing 1", "west wing 2"],
    }
    _, schema, doubts = reviewed(tmp_path, columns, detection_limits=["half"])
    assert doubts == []
    assert [schema.columns[name].values for name in ("readmitted", "test")] == [["<30", ">30", "NO"], ["+", "-"]]


def test_ids_and_dates_get_no_slope(tmp_path):
    days = [int(f"{day:%Y%m%d}") for day in pd.date_range("2020-01-25", periods=ROWS)]
    columns = {"SEQN": SERIALS // 50, "eid": SERIALS, "seen": days, "case_id": days, "weight": WEIGHTS}
    source, schema, doubts = reviewed(tmp_path, columns)
    assert list(planned(job("logistic"), schema).job.data.features) == ["weight"]
    assert (cells_of(source)["seen"][0], cells_of(source)["case_id"][0]) == ("2020-01-25", "20200125")
    assert "--type seen=number" in "\n".join(review(doubts))
    assert reviewed(tmp_path, columns, type=["seen=number"])[1].columns["seen"].type == "number"

    source, *_ = reviewed(tmp_path, {"seen": [25012020, 1022020]}, type=["seen=date"], dates="day-first")
    assert cells_of(source)["seen"][:2] == ["2020-01-25", "2020-02-01"]


@pytest.mark.parametrize(("way", "values"), [("limit", ["1.5", "60"]), ("half", ["0.75", "60"]), ("missing", ["", ""])])
def test_detection_limits_are_read_as_the_owner_says_and_the_analyst_is_told(tmp_path, way, values):
    columns = {"crp": ["< 1,5", ">60", "<1,5", "2,5"], "weight": WEIGHTS}
    source, schema, _ = reviewed(tmp_path, columns, detection_limits=[way])
    assert cells_of(source)["crp"][:4] == [*values, values[0], "2.5"]
    (note,) = planned(job("logistic"), schema).notes
    assert "detection limit" in note
    assert note.endswith("in 'crp' (at north, south).")


def test_a_column_that_a_node_would_refuse_is_in_no_default_job(tmp_path):
    _, schema, _ = reviewed(tmp_path, {"crp": ["<1.5", "<1.5", "2.5"], "weight": WEIGHTS})
    assert schema.columns["crp"].type == "number"
    assert list(drafted({"north": schema, "south": schema}).data.features) == ["weight"]
    assert "'crp' was left out" in planned(job("logistic"), schema).notes[0]
    assert "--detection-limits" in planned(job("logistic", features={"crp": {"type": "number"}}), schema).notes[0]


def test_a_doubt_reaches_only_the_jobs_that_it_can_move(tmp_path):
    columns = {"race": range(1, 7), "weight": but(WEIGHTS, 999)}
    _, north, _ = reviewed(tmp_path, columns)
    _, south, _ = reviewed(tmp_path, columns, type=["race=number"], as_is=["weight"])
    codes, missing = planned(job("logistic"), north, south).notes
    assert "may be codes of categories are used as quantities, in 'race' (at north)." in codes
    assert "'weight' (at north)" in missing
    assert "999" not in missing + north.columns["weight"].model_dump_json()
    careful = {"race": {"type": "category"}, "weight": {"type": "number", "missing": [999]}}
    assert planned(job("logistic", features=careful), north, south).notes == []

    _, typed, _ = reviewed(tmp_path, columns, type=["race=category"])
    assert planned(job("logistic"), north, typed).job.data.features["race"].values == list("123456")


def test_the_analyst_is_told_of_units_that_differ(tmp_path):
    _, north, _ = reviewed(tmp_path, {"fat": ["12%", "30.5%"]})
    _, south, _ = reviewed(tmp_path, {"fat": [0.12, 15.5]})
    assert "in % at north, without a unit at south" in planned(job("logistic"), north, south).notes[0]
    assert planned(job("logistic"), north).notes == []


def test_marks_reach_drafts_and_undeclared_columns_and_no_other_code_can_be_planned(tmp_path):
    _, north, _ = reviewed(tmp_path, {"weight": but(WEIGHTS, "?"), "ca": ["?"], "y": but(LABEL, "?")})
    _, south, _ = reviewed(tmp_path, {"weight": WEIGHTS, "ca": WEIGHTS})
    data = drafted({"north": north, "south": south}).data
    assert (data.missing, data.features["weight"].missing, data.features["ca"].missing) == (["?"],) * 3
    declared = planned(job("logistic", features={"weight": {"type": "number"}}), north, south)
    assert "does not list, in 'weight' (? at north), 'y' (? at north)." in declared.notes[0]

    asked = Job.model_validate(statistics({"mean": {"kind": "mean", "column": "weight"}}))
    plan = planned(asked, north, south)
    assert plan.notes == ["'?' counts as missing in 'weight'."]
    assert departure(asked, plan) is None
    forged = type(plan).model_validate_json(plan.model_dump_json().replace('["?"]', '["?","61.5"]'))
    assert departure(asked, forged) == "data.features.weight.missing"


@pytest.mark.slow
def test_a_draft_of_the_heart_data_runs(clusters, reference):
    files = [reference / f"data/heart/{site}.csv" for site in ("cleveland", "hungarian", "switzerland", "va")]
    cluster = clusters(4)
    cluster.plan(statistics({"rows": {"kind": "count"}}), files)
    schemas = {home.path.name: Vault(home).catalogue()["data"] for home in cluster.homes[:-1]}
    result, _ = cluster.train(drafted(schemas, "exang"), files)
    assert result.model.coefficients["oldpeak"] > 0
    assert any("stand apart" in warning and "'chol'" in warning for warning in result.warnings)


@pytest.mark.parametrize(("common", "rare"), [("no", "yes"), (1, 2)])
def test_a_label_whose_positive_value_is_rare_at_every_site_is_drafted(tmp_path, common, rare):
    _, schema, _ = reviewed(tmp_path, {"weight": WEIGHTS, "y": [rare] * 4 + [common] * ROWS})
    label = planned(drafted({"north": schema, "south": schema}, positive=rare), schema).job.data.label
    assert (label.negative, label.positive) == ([common], [rare])


@pytest.mark.slow
def test_a_label_whose_positive_value_is_rare_at_every_site_trains(clusters, tmp_path):
    table = pd.DataFrame({"weight": WEIGHTS, "y": ["yes"] * 4 + ["no"] * (ROWS - 4)})
    _, schema, _ = reviewed(tmp_path, table)
    spec = drafted({"north": schema, "south": schema}, positive="yes").model_dump()
    spec["data"]["holdout"] = 0
    model = clusters(2).train(spec, [table, table])[0].model
    odds = np.exp(model.intercept + model.coefficients["weight"] * WEIGHTS)
    assert (odds / (1 + odds)).sum() == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": ["weight"]}, "--type takes COLUMN=VALUE"),
        ({"type": ["weight=float"]}, "--type: Input should be 'number'"),
        ({"missing": ["wieght=9"]}, "--missing names a column that the table lacks"),
        ({"type": ["ward=number"]}, "'ward' holds no number"),
        ({"type": ["ward=date"]}, "'ward' is not read as dates"),
        ({"type": ["serial=category"]}, "'serial' has no values that 5 rows share"),
        ({"rename": ["ward=Weight"]}, "same name"),
        ({"leave_out": ["weight", "ward", "serial", "y"]}, "no column is left"),
    ],
    ids=range(8),
)
def test_an_option_that_cannot_apply_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        reviewed(tmp_path, {"weight": WEIGHTS, "ward": ["east", "west"], "serial": SERIALS}, **settings)


@pytest.mark.slow
def test_settings_add_up_over_updates_and_reach_an_edited_schema(tmp_path):
    table = pd.DataFrame({"race": np.arange(ROWS) % 6, "weight": but(WEIGHTS, 999, "?"), "town": "Łódź"})
    home = enrol_with_data(tmp_path, table, table)[0]

    def data(*arguments):
        return call("mpc-party", "data", *arguments, f"--home={home.path}", cwd=tmp_path)

    told = data("update", "data", "--missing=?", "--draft=schema.json")
    assert "line 2 has '999'" in told
    assert "--missing weight=999, or --as-is weight" in told
    data("update", "data", "--missing=?", "--schema=schema.json")
    assert "Check these" not in data("update", "data", "--missing=weight=999", "--type=race=category")
    columns = Vault(home).catalogue()["data"].columns
    assert (columns["race"].type, columns["weight"].doubts) == ("category", [])
    assert np.isnan((cells := Vault(home).read("data", Vault(home).fingerprint("data"))["weight"]).numbers).sum() == 1
    assert cells.counts[cells.missing()] == [2]


def test_the_options_of_a_local_consortium_become_each_party_s_arguments():
    files = {"north": Path("a.csv"), "south": Path("b.xlsx")}
    given = LocalReading(
        {"missing": "?", "type": {"race": "category"}}, {"south": {"missing": {"a": [0, 9]}, "sheet": 1}}
    )
    typed = LocalReading.from_command_line(
        {"missing": ["?"], "type": ["race=category"], "sheet": None},
        ["south:missing=a=0", "south:--missing=a=9", "south:sheet=1"],
    )
    for reading in (given, typed):
        assert reading.arguments(files) == {
            "north": ["--missing=?", "--type=race=category"],
            "south": ["--missing=?", "--missing=a=0", "--missing=a=9", "--type=race=category", "--sheet=1"],
        }
    assert LocalReading.from_command_line({}, ["north:skip-failed"]).arguments(files)["north"] == ["--skip-failed"]
    for wrong, message in [
        ("north", "write NAME:OPTION=VALUE"),
        ("nort:sheet=1", "did you mean 'north'"),
        ("north:shet=1", "did you mean 'sheet'"),
        ("north:decimal=dot", "--decimal: Input should be"),
    ]:
        with pytest.raises(InputError, match=message):
            LocalReading.from_command_line({}, [wrong]).arguments(files)


@pytest.mark.slow
def test_run_and_the_local_client_take_the_options_and_show_the_review_without_values(tmp_path, capsys):
    north = pd.DataFrame({"weight": but(WEIGHTS, 9999), "race": np.arange(ROWS) % 6, "only_here": 1})
    south = pd.DataFrame({"weight": but(WEIGHTS, 7777, "?"), "race": np.arange(ROWS) % 6})
    spec = statistics({"mean": {"kind": "mean", "column": "weight"}})
    options = {"missing": "?", "leave_out": "only_here", "party_options": {"south": {"missing": {"weight": 7777}}}}
    with shared_fork_server(), Client.local({"north": north, "south": south}, **options) as client:
        result = client.run(spec, progress=False).result
    assert result.statistics["mean"].value == pytest.approx(np.mean([9999, *WEIGHTS[1:], *WEIGHTS[2:]]), abs=1e-3)
    assert any("'weight' (at north)" in warning for warning in result.warnings)
    told = capsys.readouterr().err
    assert "--missing weight=CODE" in told
    assert "9999" not in told + str(result.warnings)

    north.to_csv(tmp_path / "north.csv", index=False)
    (tmp_path / "job.json").write_text(json.dumps(spec))
    run = ["mpc-service", "run", "job.json", "--party=a=north.csv", "--party=b=north.csv", "--json"]
    told = call(*run, "--missing=weight=9999", "--party-option=a:type=race=category", cwd=tmp_path)
    assert json.JSONDecoder().raw_decode(told)[0]["statistics"]["mean"]["value"] == pytest.approx(WEIGHTS[1:].mean())
    assert ("a: Check these" in told, "b: Check these" in told) == (False, True)
    assert "'wieght', which no party has" in call(*run, "--missing=wieght=9999", cwd=tmp_path, status=2)


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "shown"), [("ascii", r"\u0141\u00f3d\u017a"), ("latin-1", r"\u0141ód\u017a")])
def test_a_terminal_that_lacks_a_letter_shows_its_escape(tmp_path, encoding, shown):
    table = pd.DataFrame({"town": ["Łódź"] * 10, "y": range(10)})
    home = enrol_with_data(tmp_path, table, table)[0]
    terminal = {"env": os.environ | {"PYTHONIOENCODING": encoding}, "encoding": encoding}
    assert shown in call("mpc-party", "data", "add", tmp_path / "given.csv", f"--home={home.path}", **terminal)


def test_an_earlier_snapshot_keeps_its_reading_until_it_is_updated(tmp_path):
    """The stored folder is what `data add stays.csv` of release 0e0a2c4 wrote, with a map from `weight` to `kg`."""
    stored = Path(__file__).parents[1] / "stored" / "0e0a2c4-reading"
    home = enrol_with_data(tmp_path, released.patients(), released.patients())[0]
    shutil.copytree(stored, home.path, dirs_exist_ok=True)
    before = json.loads((stored / "datasets.json").read_text())["datasets"]["stays"]

    def reading(home: Home):
        offer = Vault(home).find("stays")
        snapshot = Vault(home).read("stays", offer.fingerprint)
        return offer, {name: cells.spellings[cells.codes[0]].as_py() for name, cells in snapshot.all_columns()}

    call("mpc-party", "data", "add", tmp_path / "given.csv", f"--home={home.path}")  # This rewrites the index.
    offer, first_row = reading(home)
    assert (offer.fingerprint, offer.published.model_dump(mode="json")) == (before["fingerprint"], before["published"])
    assert first_row == {"SEQN": "100", "seen": "20200101", "fee": "$37.50", "diag": "0389", "kg": "?", "y": "0"}
    plan = planned(job("logistic"), offer.published)
    assert (list(plan.job.data.features), plan.notes) == (["SEQN", "seen", "fee", "diag", "kg"], [])
    assert (plan.job.data.features["diag"].type, plan.job.data.features["kg"].missing) == ("number", [])

    call("mpc-party", "data", "update", "stays", f"--home={home.path}", cwd=home.path)
    offer, first_row = reading(home)
    assert (first_row["seen"], first_row["fee"]) == ("2020-01-01", "37.50")
    assert (offer.published.columns["SEQN"].type, offer.published.columns["kg"].missing) == ("id", ["?"])
    assert offer.published.columns["diag"].values == ["0389", "389", "V586"]


@pytest.fixture
def offered(tmp_path):
    """Runs `data add` or `data update` on a table, with an `edited` schema if given, and returns what is published."""
    table = pd.DataFrame({"y": LABEL})
    home = enrol_with_data(tmp_path, table, table)[0]

    def run(command, columns, *options, edited=None):
        reviewed(tmp_path, columns)
        if edited:
            (tmp_path / "schema.json").write_text(json.dumps({"rows": ROWS, "columns": edited}))
            options += (f"--schema={tmp_path / 'schema.json'}",)
        arguments = [*command.split(), str(tmp_path / "t.csv"), *options, f"--home={home.path}"]
        assert CliRunner().invoke(data_commands.app, arguments, catch_exceptions=False).exit_code == 0
        return Vault(home).catalogue()["data"].model_dump(exclude_defaults=True)["columns"]

    return run


def test_an_update_redrafts_a_hidden_column_only_if_it_changes_its_type(offered):
    columns, hidden = {"dx": ["0389", "389", "V586"]}, {"dx": {"type": "text"}}
    offered("add", columns, "--type=dx=code", edited=hidden)
    assert offered("update data", columns) == hidden
    assert offered("update data", columns, "--type=dx=code") == hidden
    assert offered("update data", columns, "--type=dx=category")["dx"]["type"] == "category"


def test_a_column_that_is_found_to_hold_codes_is_converted_as_it_is_written(tmp_path):
    def values(cells, **settings):
        column = reviewed(tmp_path, {"dx": cells}, **settings)[1].columns["dx"]
        return column.verbatim and column.values

    codes = ["0389", "389", "V586"]
    assert values(codes, map={"dx": {"codes": {"0389": "sepsis"}}}) == ["389", "sepsis", "V586"]
    assert values(codes, map={"dx": {"codes": {"V586": "drugs"}}}) == ["0389", "389", "drugs"]
    assert values(codes, missing=["dx=389"]) == ["0389", "V586"]
    assert not values([61.5, 70.5, "M99"], missing=["M99"])
    source = read(tmp_path, "dx;x\n" + "250.001;1,5\nV58.6;1,5\n428.123;1,5\n" * 9)
    assert cells_of(source)["dx"][:3] == ["250.001", "v58.6", "428.123"]


def test_a_conversion_of_units_hides_no_missing_code(tmp_path):
    columns = {"lb": but(WEIGHTS, *[999] * 12)}
    to_kg = {"name": "kg", "times": 0.45359237}
    assert "--missing kg=999" in "\n".join(review(reviewed(tmp_path, columns, map={"lb": to_kg})[2]))
    assert not reviewed(tmp_path, columns, map={"lb": to_kg}, missing=["kg=999"])[2]
    assert not reviewed(tmp_path, columns, map={"lb": to_kg | {"codes": {"999": ""}}})[2]


def test_an_edited_schema_gains_new_doubts_and_units_but_not_for_a_hidden_column(offered):
    number = {"type": "number"}
    edited = {"w": number, "fio2": number | {"unit": "%"}, "race": number, "crp": {"type": "text"}}
    columns = {"w": WEIGHTS, "fio2": ["45%", "21.5%"], "race": range(6), "crp": WEIGHTS}
    offered("add", columns, "--detection-limits=half", edited=edited)
    columns |= {"w": but(WEIGHTS, 999), "fio2": [0.45, 0.215], "crp": but(WEIGHTS, 999, "<1.5", "?")}
    for _ in range(2):
        assert offered("update data", columns) == edited | {"w": number | {"doubts": ["missing_code"]}, "fio2": number}


@pytest.mark.parametrize("values", [["5%", "10%"], ["5%", "10%", "none"]])
def test_a_schema_whose_values_are_not_those_read_is_refused(offered, values):
    edited = {"dose": {"type": "category", "values": values}}
    with pytest.raises(InputError, match="'dose' is not read as the values listed"):
        offered("add", {"dose": values}, edited=edited)
    assert offered("add", {"dose": values}, "--type=dose=category", edited=edited) == edited


def test_half_puts_no_value_above_a_negative_limit(tmp_path):
    source, *_ = reviewed(tmp_path, {"excess": ["<-30", "<3", -12.5]}, detection_limits=["half"])
    assert cells_of(source)["excess"][:3] == ["-30", "1.5", "-12.5"]


def test_no_type_settles_percentages_beside_fractions(tmp_path):
    columns = {"p": [0.12, "15%", 0.3]}
    assert "--type p=number" not in "\n".join(review(reviewed(tmp_path, columns)[2]))
    assert reviewed(tmp_path, columns, type=["p=number"])[1].columns["p"].doubts == ["mixed"]
    source, schema, doubts = reviewed(tmp_path, columns, map={"p": {"codes": {"15%": "0.15"}}})
    assert (cells_of(source)["p"][:3], schema.columns["p"].unit, doubts) == (["0.12", "0.15", "0.3"], None, [])


def test_an_amount_is_not_guessed_to_have_three_decimals(tmp_path):
    columns = {"fee": ["1.200 €", "950 €"]}
    for others in ({}, {"weight": WEIGHTS}):
        with pytest.raises(InputError, match="'fee' has numbers that can be read two ways; set --decimal"):
            reviewed(tmp_path, columns | others)
    assert cells_of(reviewed(tmp_path, columns, decimal="comma")[0])["fee"][:2] == ["1200", "950"]
    source, *_ = reviewed(tmp_path, {"fee": ["$1,200", "$950"], "fuel": ["$3.459", "$3.50"]})
    assert (cells_of(source)["fee"][0], cells_of(source)["fuel"][0]) == ("1200", "3.459")


@pytest.mark.parametrize("limit", ["<1.5", "<1,5"])
def test_a_named_column_has_detection_limits_even_if_it_has_nothing_else(tmp_path, limit):
    source, schema, _ = reviewed(tmp_path, {"crp": [limit]}, detection_limits=["crp=half"])
    assert (cells_of(source)["crp"][0], schema.columns["crp"].detection_limits) == ("0.75", "half")


def test_an_amount_in_brackets_is_negative_wherever_its_sign_is(tmp_path):
    source, *_ = reviewed(tmp_path, {"fee": ["$(5.00)", "$  (6.00)", "(7.00) $", "($8.00)", "$4.00"]})
    assert cells_of(source)["fee"][:5] == ["-5", "-6", "-7", "-8", "4"]


def test_an_option_that_merges_spellings_of_a_number_is_a_doubt(tmp_path):
    def doubts(**settings):
        return reviewed(tmp_path, {"dx": ["0389", "389", "4019"]}, **settings)[1].columns["dx"].doubts

    assert "spellings" in doubts(map={"dx": {"codes": {"0389": "sepsis"}}})
    assert "spellings" in doubts(missing=["dx=389"])
    assert not doubts(missing=["dx=389", "dx=0389"])
    assert not doubts(missing=["dx=389"], type=["dx=code"])
