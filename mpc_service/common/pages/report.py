"""Renders a result or a study as HTML, from nothing but itself."""

import base64
import functools
import hashlib
from importlib import resources
from typing import Any

from markupsafe import Markup

from mpc_service.common.pages.downloads import WORD_FILE, table_files
from mpc_service.common.pages.figures import plots_of
from mpc_service.common.pages.rendering import templates
from mpc_service.common.pages.word import WITHOUT_WORD
from mpc_service.contract.errors import required
from mpc_service.contract.plan import disclosure
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.trust import topology_under, who_could_read
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.results.summary.descriptive import CURVE_KINDS
from mpc_service.contract.results.summary.document import MADE_UP, Chapter, Document, chapter_of, document_of
from mpc_service.contract.tasks.opening import disclosure_of
from mpc_service.contract.version import VERSION

_templates = functools.cache(templates)


def report_html(outcome: Result | StudyResult, made_up: bool = False) -> str:
    """Return a result or a study as a self-contained HTML document, which loads nothing."""
    document = document_of(outcome, made_up)
    return document_html(document, table_files(document))


def result_html(outcome: Result | StudyResult, made_up: bool = False) -> Markup:
    """Return a result or a study as an HTML fragment, which is the body of the report and of a page in the console."""
    document = document_of(outcome, made_up)
    return _body(document, table_files(document))


def plain_html(result: Result, plan: Plan) -> Markup:
    """Return the figures of a result as plain tables, for an owner. The result needs no receipts."""
    chapter = chapter_of("", result, plan)
    tables = dict(chapter.tables)
    tables.pop("ratios", None)  # The table of coefficients prints them.
    for name, asked in plan.job.statistics.items():
        if asked.kind in CURVE_KINDS and (table := tables.get(f"statistics.{name}")):
            tables[f"statistics.{name}"] = table._replace(layout=None)  # At every time, since all of them left.
    if "statistics" in tables and tables["statistics"].is_detail:
        del tables["statistics"]
    return _render("plain.html", chapter=chapter, tables=tables.values())


def document_html(document: Document, files: dict[str, bytes]) -> str:
    """Return the self-contained report, from which `files` can be downloaded."""
    static = resources.files(__package__) / "static"
    style = "".join((static / name).read_text("utf-8") for name in ("page.css", "report.css"))
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return str(
        _render("report.html", document=document, body=_body(document, files), style=style, style_hash=style_hash)
    )


def _body(document: Document, files: dict[str, bytes]) -> Markup:
    links = {
        name: f"data:application/octet-stream;base64,{base64.b64encode(own).decode()}" for name, own in files.items()
    }
    word_link = links.pop(WORD_FILE, None)
    return _render(
        "result.html",
        document=document,
        made_up=MADE_UP,
        word_link=word_link,
        without_word=WITHOUT_WORD,
        csv_links=links,
        plots_of=plots_of,
        settings_of=settings_of,
        opened_by=_opened,
        readers=dict.fromkeys(line for chapter in document.chapters for line in _readers(chapter)),
        recipients=disclosure.recipients,
        without_privacy=disclosure.WITHOUT_PRIVACY,
        topology_under=topology_under,
        version=VERSION,
    )


def _render(template: str, **values: Any) -> Markup:
    return Markup(_templates().get_template(template).render(values))


def _readers(chapter: Chapter) -> list[str]:
    return who_could_read(chapter.plan, required(chapter.result.receipts).roster)


def _opened(chapter: Chapter) -> list[str]:
    gate = chapter.result.gate
    if gate and not gate.passed:
        return [
            *disclosure_of(chapter.plan.withheld()),
            "To every party and the front end too: that it failed the gate.",
        ]
    return disclosure_of(chapter.plan)


def settings_of(plan: Plan) -> dict[str, str]:
    """Return a job's task, data set, holdout and every other setting that is not a default, as text by key."""
    job = plan.job.model_dump(mode="json", exclude_defaults=True, exclude={"statistics"})
    data = job.pop("data", {})
    always = {"task": plan.job.task, "dataset": plan.job.data.dataset, "holdout": plan.job.data.holdout_fraction}
    return {name: _as_text(value) for name, value in (always | data | job).items()}


def _as_text(value: object) -> str:
    """Write a JSON value on one line, without quotes or braces."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    if not isinstance(value, dict):
        return str(value)
    parts = []
    for key, inner in value.items():
        text = _as_text(inner)
        parts.append(f"{key} ({text})" if isinstance(inner, dict) else f"{key} {text}")
    return ", ".join(parts)
