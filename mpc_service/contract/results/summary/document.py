"""What a report holds and in which order, whether it is then written as text, as HTML or for Word."""

from collections.abc import Iterator
from typing import NamedTuple

from mpc_service.contract.kinds import kind_named
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.study import StudyResult
from mpc_service.contract.results.summary import methods, sentences
from mpc_service.contract.results.summary.formatting import count_text
from mpc_service.contract.results.summary.inference import likelihood_ratio_table
from mpc_service.contract.results.summary.table import Layout, Line, Row, Table
from mpc_service.contract.results.summary.tables import tables_of

MADE_UP = "MADE-UP DATA. These figures come from mock tables, and say nothing about any real person."


class Chapter(NamedTuple):
    """The part of a report that is about one analysis. That of a single job has no name."""

    name: str
    result: Result
    plan: Plan
    title: str
    introduction: list[str]
    warnings: list[str]
    tables: dict[str, Table]
    remarks: list[str]
    methods: str

    @property
    def printed_tables(self) -> dict[str, Table]:
        """The tables that are not only offered as files."""
        return {name: table for name, table in self.tables.items() if not table.is_detail}


class Document(NamedTuple):
    """A report on a job or a study. `warnings`, `failures` and `tables` are those of a study as a whole."""

    id: str
    title: str
    made_up: bool
    preface: list[str]
    warnings: list[str]
    failures: dict[str, str]
    tables: dict[str, Table]
    chapters: list[Chapter]
    methods: str
    is_study: bool


def document_of(outcome: Result | StudyResult, made_up: bool = False) -> Document:
    """Gather the report on a result or a study. It is marked as `made_up` too if a plan says so."""
    title = sentences.heading(outcome)
    results = [outcome] if isinstance(outcome, Result) else outcome.analyses.values()
    made_up = made_up or any(MADE_UP in sentences.plan_of(result).notes for result in results)
    if isinstance(outcome, Result):
        chapter = chapter_of("", outcome, sentences.plan_of(outcome))
        job = chapter.plan.job
        preface = list(_preface(job.purpose, job.reference))
        setting = methods.setting([chapter.plan], [outcome])
        return Document(outcome.id, title, made_up, preface, [], {}, {}, [chapter], setting, is_study=False)

    chapters = [chapter_of(name, result, sentences.plan_of(result)) for name, result in outcome.analyses.items()]
    shared = _shared_warnings(chapters)
    guarantee = [f"Privacy: {outcome.privacy.statement}"] if outcome.privacy else []
    tables = {"analyses": _overview(chapters, outcome.failures)}
    if outcome.likelihood_ratio_tests:
        tables["likelihood_ratio_tests"] = likelihood_ratio_table(outcome.likelihood_ratio_tests)
    return Document(
        id=outcome.id,
        title=title,
        made_up=made_up,
        preface=[*_preface(outcome.purpose, outcome.reference), *guarantee],
        warnings=[*outcome.warnings, *(f"In every analysis: {warning}" for warning in shared)],
        failures=outcome.failures,
        tables=tables,
        chapters=list(_without_repeats(chapters, shared)),
        methods=methods.of_study(outcome, [chapter.plan for chapter in chapters]),
        is_study=True,
    )


def chapter_of(name: str, result: Result, plan: Plan) -> Chapter:
    """Gather all that there is to say about one result."""
    return Chapter(
        name=name,
        result=result,
        plan=plan,
        title=plan.job.own_title or sentences.description(result, plan),
        introduction=list(sentences.introduction(result, plan)),
        warnings=[warning for warning in result.warnings if warning != MADE_UP],
        tables=tables_of(result, plan),
        remarks=list(sentences.remarks(result, plan)),
        methods=methods.of_analysis(result, plan),
    )


def _preface(purpose: str | None, reference: str | None) -> Iterator[str]:
    if purpose:
        yield f"Purpose: {purpose}"
    if reference:
        yield f"Reference: {reference}"


def _shared_warnings(chapters: list[Chapter]) -> list[str]:
    if len(chapters) < 2:
        return []
    return [warning for warning in chapters[0].warnings if all(warning in own.warnings for own in chapters)]


def _without_repeats(chapters: list[Chapter], shared_warnings: list[str]) -> Iterator[Chapter]:
    """Take out the warnings that head the study, and print each flow of rows once."""
    first_with_flow: dict[str, str] = {}
    for chapter in chapters:
        tables = dict(chapter.tables)
        introduction = list(chapter.introduction)
        if flow := tables.get("flow"):
            first = first_with_flow.setdefault(flow.csv(), chapter.name)
            if first != chapter.name and not flow.is_detail:
                tables["flow"] = flow._replace(is_detail=True)
                introduction.append(f"The flow of rows is the same as in the analysis {first}.")
        warnings = [warning for warning in chapter.warnings if warning not in shared_warnings]
        yield chapter._replace(introduction=introduction, warnings=warnings, tables=tables)


def _overview(chapters: list[Chapter], failures: dict[str, str]) -> Table:
    rows: list[Row] = []
    lines = []
    for chapter in chapters:
        model = chapter.result.model
        count = model.rows if model and model.rows else chapter.result.rows
        events = model.events if model else None
        warnings = len(chapter.warnings)
        rows.append((chapter.name, [count, events, warnings]))
        what = kind_named(model.kind).title if model else chapter.plan.job.task
        counts = ["" if figure is None else count_text(figure) for figure in (count, events)]
        lines.append(Line(f"{chapter.name}: {what}", [*counts, str(warnings)]))
    rows += [(name, [None] * 3) for name in failures]
    lines += [Line(f"{name}: failed") for name in failures]
    return Table(
        ["rows", "events", "warnings"], rows, title="Analyses", layout=Layout(["Rows", "Events", "Warnings"], lines)
    )
