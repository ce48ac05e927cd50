"""The console, the owner's page and the report, in a browser. The tests share one `mpc-service up`.

The first test needs it to be empty. Any of the others can run alone.
"""

import base64
import csv
import hashlib
import json
import os
import re
import shutil
import signal
from types import SimpleNamespace
from xml.etree import ElementTree

import httpx
import numpy as np
import pandas as pd
import pytest
from support import programs
from support.browsing import Tab, chromium, expect
from support.cluster import offer
from support.deployment import eventually
from support.networks import exported
from support.oracles import job, private, statistics
from support.programs import call
from torch import nn

from mpc_service import Client, load_model
from mpc_service.common.home import Home
from mpc_service.contract.job.schema import Budget
from mpc_service.contract.plan.study_part import analysis_id
from mpc_service.frontend.console.pages import page as render_page
from parties.node.requests import Requests
from parties.node.studies import Studies
from parties.node.vault import Vault

pytestmark = pytest.mark.slow

MARKUP, FORMULA = '"><marquee>$x^$', "=1+cmd|' /C calc'!A0"
_RANDOM = np.random.default_rng(0)
ODD = pd.DataFrame(
    {MARKUP: _RANDOM.choice([MARKUP + "a", "</textarea><marquee>"], 600), FORMULA: _RANDOM.normal(size=600)}
)
ODD = ODD.assign(y=1 * (ODD[FORMULA] + _RANDOM.logistic(size=600) > 0), week=_RANDOM.integers(1, 9, 600))
ODD_JOB = job("logistic", dataset="odd", holdout=0.4)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    home = tmp_path_factory.mktemp("up")
    process = programs.start("mpc-service", "up", "--ask", "--port=0", f"--home={home}")
    try:
        with open(process.pipe.fileno(), closefd=False) as output:
            printed = "".join(output.readline() for _ in range(8))
        url, token = re.search(r"Open (\S+)", printed)[1], re.search(r"TOKEN=(\S+)", printed)[1]
        pages = {
            name: rest for name, *rest in re.findall(r"page of (\w+) is at (\S+), with the password (\S+)", printed)
        }
        with chromium() as browser:
            homes = {name: Home(home / name) for name in pages}
            yield SimpleNamespace(
                url=url, token=token, pages=pages, homes=homes, browser=browser, client=Client(url, token)
            )
    finally:
        os.kill(process.pid, signal.SIGTERM)
        process.wait()
        process.pipe.close()


@pytest.fixture(scope="module")
def analyst(up):
    tab = Tab(up.browser, up.url).sign_in(up.token)
    tab.sees("supplies randomness")
    return tab


@pytest.fixture(scope="module")
def owner(up):
    password = call("mpc-party", "accounts", "add", "bea", "--generate", f"--home={up.homes['north'].path}").strip()
    tab = Tab(up.browser, up.pages["north"][0]).sign_in(password, "bea")
    expect(tab.page.get_by_role("link", name="Leak audit")).to_be_visible()
    return tab


def approve(up, job_id, *names):
    for requests in (Requests(up.homes[name]) for name in names or up.homes):
        eventually(lambda own=requests: job_id in [request.job for request in own.newest(5, pending=True)])
        requests.approve(job_id, "its owner")


def finished(up, spec):
    approve(up, job_id := up.client.submit(spec).id, *up.client.check(spec).job.data.parties)
    assert list(up.client.follow(job_id))[-1].error is None
    return job_id


def test_each_needs_its_own_login_and_starts_empty(up):
    analyst, owner = Tab(up.browser, up.url), Tab(up.browser, up.pages["north"][0])
    analyst.sign_in(up.pages["north"][1]).sees("not a token", "login-failed")
    analyst.sign_in(up.token).sees("supplies randomness", "overview")
    analyst.press("Jobs", "link")
    analyst.sees("no jobs yet", "jobs-empty")
    owner.sign_in(up.token).sees("not the password", "owner-login-failed")
    owner.sign_in(up.pages["north"][1]).sees("Nothing is waiting", "owner-requests-empty")
    empty = {"Results": "No result has", "Leak audit": "no model yet", "Budget": "no limit", "Data sets": "mean_radius"}
    for name, text in empty.items():
        owner.press(name, "link")
        owner.sees(text, f"owner-{name[:4].lower()}-empty")
    for tab in (analyst, owner):
        tab.page.close()


def test_an_analyst_trains_and_an_owner_approves_by_keyboard(up, analyst, owner):
    analyst.press("Jobs", "link")  # The overview must be gone, or its old link could take the next key.
    expect(analyst.page.get_by_text("supplies randomness")).to_have_count(0)
    analyst.press("Parties and data", "link")
    analyst.page.get_by_role("link", name="data", exact=True).press("Enter")
    analyst.sees("values benign, malignant", "dataset")
    analyst.press("Train a model", "link")
    analyst.page.get_by_label("Label").select_option("mean_area")
    expect(analyst.page.get_by_label("in YAML")).to_have_value(re.compile("kind: linear"))
    analyst.page.get_by_label("Label").select_option("diagnosis")
    expect(editor := analyst.page.get_by_label("in YAML")).to_have_value(re.compile("kind: logistic"))
    text = editor.input_value()
    editor.fill(text.replace("mean_radius", "mean_radios"))
    analyst.sees("did you mean 'mean_radius'", "new-failed")
    editor.fill(text)
    analyst.sees("This job is valid", "new")
    analyst.press("Get a quote")
    analyst.sees("rounds and", "new-quote")
    analyst.press("Submit the job")
    analyst.sees("Awaiting the approval of north, south, west", "job-waiting")

    owner.press("Requests", "link")
    owner.sees("train logistic on data", "owner-requests")
    owner.press("train logistic on data", "link")
    owner.sees("MB over all links", "owner-request")
    owner.sees("diagnosis, which the model predicts")
    owner.press("Approve")
    owner.sees("take your approval back")
    analyst.sees("Awaiting the approval of south, west")
    approve(up, job_id := analyst.page.url.rpartition("/")[2], "south", "west")
    analyst.sees("Logistic regression on 455 rows", "result")
    analyst.sees("truly malignant")
    model = load_model(analyst.download("Download the model"))
    assert model.classes_.tolist() == ["benign", "malignant"] and model.onnx == up.client.finished(job_id).onnx
    assert not any(
        secret in url for url in analyst.requested + owner.requested for secret in (up.token, up.pages["north"][1])
    )
    assert analyst.page.context.cookies() == []


def test_the_editor_asks_again_for_a_slow_quote_and_uploads_a_network(up):
    tab = Tab(up.browser, up.url).sign_in(up.token)
    tab.sees("supplies randomness")
    tab.go("/new?dataset=data")
    tab.page.get_by_label("in YAML").fill(json.dumps(job("linear", {"column": "mean_area", "type": "number"})))
    tab.sees("This job is valid: train linear")
    not_ready = render_page("verdict.html", faults=[], noun="job", summary="", warnings=[], is_slow=True).body
    tab.page.route("**/pages/quote", lambda route: route.fulfill(body=not_ready, content_type="text/html"), times=1)
    tab.press("Get a quote")
    tab.sees("rounds and")
    assert sum(url.endswith("/pages/quote") for url in tab.requested) >= 2

    tab.page.get_by_label("Model", exact=True).select_option("onnx")
    network = exported(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)))
    tab.page.get_by_label("The ONNX file").set_input_files({"name": "a.onnx", "mimeType": "", "buffer": network})
    expect(tab.page.get_by_label("in YAML")).to_have_value(re.compile(f"sha256:{hashlib.sha256(network).hexdigest()}"))
    tab.page.close()


def test_progress_cancelling_and_refusal(up, analyst, owner):
    endless = job(
        "mlp",
        {"column": "mean_area", "type": "number"},
        training={"epochs": 1000, "batch_size": 8},
        parties=["north", "south"],
    )
    approve(up, job_id := up.client.submit(endless).id, "north", "south")
    analyst.go(f"/jobs/{job_id}")
    analyst.sees("left in this stage", "job-running")
    analyst.press("Cancel the job")
    analyst.sees("Start a new job")
    assert up.client.status(job_id).state == "cancelled"

    job_id = up.client.submit(endless).id
    eventually(lambda: Requests(up.homes["north"]).newest(1, pending=True))
    owner.go(f"/requests/{job_id}")
    owner.sees(job_id)
    owner.page.get_by_label("give a reason").fill(f"No: {MARKUP}")
    owner.press("Reject")
    analyst.go(f"/jobs/{job_id}")
    analyst.sees(f"north rejected the job: No: {MARKUP}", "job-failed")
    analyst.go("/jobs/job-none")
    analyst.sees("no job with this ID", "missing")
    analyst.go("/../v1/datasets")
    analyst.sees("no such page")


@pytest.fixture(scope="module")
def odd(up, owner, tmp_path_factory):
    """The ID of a finished job on the odd table, which north has approved on its page."""
    for name, rows in (("north", ODD[:400]), ("south", ODD[400:])):
        rows.to_csv(path := tmp_path_factory.mktemp("odd") / "odd.csv", index=False)
        offer(up.homes[name], "odd", path)
    eventually(lambda: [len(dataset.parties) for dataset in up.client.datasets()] == [3, 2])
    job_id = up.client.submit(ODD_JOB).id
    approve(up, job_id, "south")
    eventually(lambda: job_id in [request.job for request in Requests(up.homes["north"]).newest(5, pending=True)])
    owner.go(f"/requests/{job_id}")
    owner.sees(job_id)
    owner.press("Approve")
    assert list(up.client.follow(job_id))[-1].error is None
    return job_id


def plotted(tab):
    """The texts in the page's plots."""
    sources = [image.get_attribute("src").partition(",")[2] for image in tab.page.locator("img").all()]
    return [text.strip() for source in sources for text in ElementTree.fromstring(base64.b64decode(source)).itertext()]


def test_markup_and_formulas_stay_text(up, analyst, owner, odd, tmp_path):
    for page in ("/datasets/odd", "/new?dataset=odd", f"/jobs/{odd}"):
        analyst.go(page)
        analyst.sees({"/d": "What is published", "/n": "This job is valid", "/j": "Receipts"}[page[:2]])
        analyst.sees(MARKUP)
    assert FORMULA in plotted(analyst) and any(text.startswith(MARKUP) for text in plotted(analyst))
    analyst.page.get_by_text("Tables as CSV").click()
    with analyst.download("coefficients.csv", "link").open(encoding="utf-8-sig", newline="") as file:
        assert f"'{FORMULA}" in [line[0] for line in csv.reader(file)]
    analyst.go(f"/jobs/{odd}/result.json")
    analyst.sees("no such page")
    analyst.go(f"/jobs/{odd}")
    owner.go(f"/requests/{odd}")
    owner.sees(MARKUP)

    call("mpc-service", "jobs", "download", odd, f"--url={up.url}", f"--token={up.token}", f"--out={tmp_path}")
    path = tmp_path / "report.html"
    assert path.read_bytes() == analyst.download("report.html").read_bytes()
    report = Tab(up.browser, path.as_uri())
    for text in (
        MARKUP,
        "ROC curve",
        "Calibration",
        "Confusion matrix",
        "Who took part",
        "What was opened",
        "Receipts",
    ):
        report.sees(text, "report" * (text == MARKUP))
    assert all(image.evaluate("image => image.naturalWidth") for image in report.page.locator("img").all())
    assert 1 <= report.page.pdf(format="A4").count(b"/Type /Page\n") <= 5


def test_an_owner_audits_a_model_and_reads_the_log(up, analyst, owner, odd):
    copy = up.homes["north"].path / "results" / odd  # With it, the audit would need no file.
    eventually((copy / "result.json").exists)
    shutil.rmtree(copy)
    owner.go(f"/results/{odd}")
    owner.sees("has not been given a copy", "owner-result-without-copy")
    owner.go(f"/audits/{odd}")
    owner.press("Run the audit")
    owner.sees("Give the analyst's result.json", "owner-audit-failed")
    analyst.go(f"/jobs/{odd}")
    owner.page.get_by_label("result.json").set_input_files(analyst.download("result.json"))
    owner.press("Run the audit")
    owner.sees("most exposed rows", "owner-audit")
    owner.press("Log", "link")
    owner.press("Check the whole log")
    owner.sees("The log is whole", "owner-log")
    expect(owner.page.get_by_role("row", name="audited").first).to_contain_text(
        "by: the account bea, on the node's page"
    )


def test_a_study_from_its_form_to_its_record(up, analyst, owner, odd):
    def write(label, text):
        analyst.page.get_by_label(re.compile(f"^{label}")).press_sequentially(text)
        expect(analyst.page.get_by_label("in YAML")).to_have_value(re.compile(re.escape(text)))

    def choose(label, value, expected):
        analyst.page.get_by_label(label, exact=True).select_option(value)
        analyst.sees(expected)

    analyst.go("/new?dataset=odd")
    choose("Ask for", "study", "Add an analysis")
    analyst.page.get_by_text("Title and purpose").click()
    write("Title", f"A {MARKUP}")
    write("Purpose", f"For {MARKUP}")
    choose("Name its columns", "formula", "write one, like")
    write("Formula", f"y ~ `{MARKUP}` + weak")
    analyst.sees("did you mean 'week'", "new-wrong-formula")
    assert analyst.page.locator("mark").inner_text() == "weak"
    analyst.page.get_by_label("Formula", exact=True).fill(f"y ~ `{MARKUP}`")
    analyst.press("Add an analysis")
    analyst.sees("This study is valid: analysis_1, analysis_2")
    analyst.page.get_by_label("Formula", exact=True).fill(f"y ~ `{MARKUP}` + `{FORMULA}`")
    expect(analyst.page.get_by_label("in YAML")).to_have_value(re.compile("calc"))
    analyst.sees("This study is valid", "new-study")
    analyst.press("Get a quote")
    analyst.press("Submit the study")
    analyst.sees("Awaiting the approval of north, south", "study-waiting")
    study_id = analyst.page.url.rpartition("/")[2]

    owner.go("/")
    owner.sees("A study: analysis_1, analysis_2", "owner-requests-study")
    owner.press(f"A {MARKUP}", "link")
    owner.sees("MB over all links", "owner-study")
    owner.sees(f"For {MARKUP}")
    owner.press("Approve")
    eventually(lambda: [study.state for study in Studies(up.homes["south"]).newest(1, pending=True)] == ["pending"])
    Studies(up.homes["south"]).approve(study_id, "its owner")
    analyst.sees("Compare the ticked analyses")
    analyst.sees("Likelihood-ratio tests", "study")
    analyst.sees(f"For {MARKUP}")
    assert b"Likelihood-ratio tests" in analyst.download("report.html").read_bytes()

    jobs = {name: analysis_id(study_id, name) for name in ("analysis_1", "analysis_2")}
    low, high = up.client.result(jobs["analysis_2"]).model.ratio_intervals[FORMULA]
    for name in jobs:
        analyst.page.get_by_label(f"Compare {name}").press("Space")
    analyst.press("Compare the ticked analyses")
    analyst.sees("Runs side by side")
    analyst.sees(f"({low:.2f} to {high:.2f})", "compare-study")
    for page, text in (("/studies", f"A {MARKUP}"), ("/jobs", f"analysis_2, in {study_id}")):
        analyst.go(page)
        analyst.sees(text, page[1:] + "-with-study")

    eventually(lambda: (up.homes["north"].path / "results" / jobs["analysis_2"] / "result.json").exists())
    owner.press("Results", "link")
    owner.sees("Results that left", "owner-results")
    owner.press("analysis_2", "link")
    owner.sees(f"({low:.2f} to {high:.2f})", "owner-result")
    owner.press("Its study", "link")
    owner.sees("The analyses", "owner-study-done")
    owner.press("A record to print", "link")
    owner.sees("approved by the account bea, on the node's page", "owner-record")
    owner.sees(f"For {MARKUP}")
    owner.page.emulate_media(media="print")
    assert "Sign out" not in (printed := owner.page.locator("body").inner_text()) and "together with any" in printed
    owner.page.emulate_media(media="null")


def test_other_results_side_by_side_and_the_budget(up, analyst, owner, odd):
    trees = finished(up, job("trees", model={"trees": 2, "depth": 2, "bins": 8}, dataset="odd", holdout=0.4))
    analyst.go(f"/jobs/{trees}")
    analyst.sees("Importances", "result-trees")
    analyst.go("/jobs")
    for job_id in (odd, trees):
        analyst.page.get_by_label(f"Compare {job_id}").press("Space")
    analyst.sees("train trees on odd", "jobs")
    analyst.press("Compare the ticked jobs")
    analyst.sees("Run 2", "compare")
    analyst.sees(f"{up.client.result(trees).metrics.auc:.3f} (")

    label = {"column": "week", "type": "survival", "event": "y", "step": 1}
    asked = {MARKUP: {"kind": "survival", "by": MARKUP}, "weeks": {"kind": "histogram", "column": "party"}}
    asked["table"] = {"kind": "table_one", "columns": [FORMULA]}
    analyst.go(f"/jobs/{(exact := finished(up, statistics(asked, dataset='odd', label=label)))}")
    analyst.sees("Log-rank test", "result-survival")
    assert f"{MARKUP}={MARKUP}a" in plotted(analyst)

    Vault(up.homes["north"]).set_budget("odd", Budget(epsilon=4), "its owner")
    asked = {"mean": {"kind": "mean", "column": FORMULA, "by": "y"}, "rows": {"kind": "count"}}
    analyst.go(f"/jobs/{(noisy := finished(up, private(statistics(asked, dataset='odd'))))}")
    analyst.sees("at most a factor of exp(1)", "result-private")
    analyst.go(f"/compare?job={exact}&job={noisy}")
    analyst.sees(f"{FORMULA}: Mean (SD)", "compare-statistics")
    expect(analyst.page.get_by_role("row", name=re.compile("^the count "))).to_contain_text(
        re.compile(r"\d \(\d.* to \d")
    )
    owner.go("/budget")
    owner.sees("Epsilon 1 spent and 3 left of 4", "owner-budget")


def test_the_owners_page_refuses_other_origins_and_guessing(up):
    url, password = up.pages["south"]
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        for served in (http.get("/"), httpx.get(up.url, trust_env=False)):
            assert "default-src 'none'; script-src 'self';" in served.headers["Content-Security-Policy"]
        token = {"Authorization": f"Bearer {http.post('/pages/login', data={'secret': password}).json()['token']}"}
        assert [http.get("/pages/", headers=headers).status_code for headers in (token, {})] == [200, 401]
        for other in ({"Origin": up.url}, {"Origin": "null"}, {"Host": "rebound.invalid"}):
            assert http.post("/pages/log/verify", headers=token | other).status_code == 403
            assert http.post("/pages/login", data={"secret": password}, headers=other).status_code == 403
        call("mpc-party", "password", "--generate", f"--home={up.homes['south'].path}")
        assert http.get("/pages/", headers=token).status_code == 401
        assert [http.post("/pages/login", data={"secret": password}).status_code for _ in range(6)] == [401] * 5 + [429]


def test_the_console_shows_each_analyst_only_their_own(up, odd):
    token = call("mpc-service", "token", "ben", f"--home={up.homes['north'].path.with_name('frontend')}").strip()
    paths = [f"jobs/{odd}{end}" for end in ("", "/result.json", "/report.html", "/coefficients.csv")]
    for path in (*paths, f"models/model{odd[3:]}/model.onnx", f"compare?job={odd}&job=other"):
        sent = ({"Authorization": f"Bearer {token}"}, {})
        assert [httpx.get(f"{up.url}/pages/{path}", headers=own, trust_env=False).status_code for own in sent] == [
            404,
            401,
        ]


def test_the_commands_draft_check_list_show_cancel_and_download(up, odd, tmp_path):
    def run(*arguments, status=0):
        return call("mpc-service", *arguments, f"--url={up.url}", f"--token={up.token}", status=status, cwd=tmp_path)

    (tmp_path / "job.yaml").write_text(text := run("new", "--label=Y", "--dataset=odd"))
    assert "job is valid: train logistic on odd" in run("check", "job.yaml")
    (tmp_path / "job.yaml").write_text(text.replace("week", "weak"))
    assert "did you mean 'week'" in run("check", "job.yaml", status=2)
    model = f"model{odd[3:]}"
    assert f"{odd}  succeeded" in run("jobs", "list")
    assert FORMULA in run("jobs", "show", odd) and "released" in run("models", "show", model)
    run("models", "download", model)
    assert (tmp_path / f"{model}.onnx").read_bytes() == up.client.finished(odd).onnx
    assert "cancelled" in run(
        "jobs", "cancel", up.client.submit(job("linear", {"column": "mean_area", "type": "number"})).id
    )
    published = httpx.get(re.search(r"schema=(\S+)", text)[1], trust_env=False).json()
    assert published == json.loads(call("mpc-service", "schema"))
