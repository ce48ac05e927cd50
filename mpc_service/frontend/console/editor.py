"""The console's editor. A form drafts a job's or a study's text, which is checked, quoted and submitted."""

import re
import secrets
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool

from mpc_service.common.pages.serving import Fields, form, go_to
from mpc_service.contract import limits
from mpc_service.contract.errors import JobError
from mpc_service.contract.validation.study import Study
from mpc_service.frontend import quotes
from mpc_service.frontend.console import choices, settings
from mpc_service.frontend.console.catalogue import find_dataset
from mpc_service.frontend.console.drafts import Draft
from mpc_service.frontend.console.pages import page
from mpc_service.frontend.routes.bodies import Body
from mpc_service.frontend.routes.catalogue import list_datasets
from mpc_service.frontend.routes.dependencies import Caller, TheService
from mpc_service.frontend.routes.models import list_models, upload_graph
from mpc_service.frontend.routes.quotes import quote_job, quote_study
from mpc_service.frontend.service import Service
from mpc_service.frontend.submission import submit, submit_analyses
from mpc_service.frontend.tables import TokenRow

router = APIRouter()

Form = Annotated[Fields, form(3 * limits.JOB_BYTES)]

_KEPT_FOR_ANOTHER_DATASET = ("form", "title", "purpose", "reference")
_POINTER = re.compile(r"(.*) \[character (\d+): (.*)\]", re.DOTALL)


class Fault(NamedTuple):
    """What is wrong with one key. A fault in a formula or an expression also has its place there."""

    key: str
    message: str
    character: str = ""
    excerpt: tuple[str, ...] = ()  # The text before the place, at it, and after it.


@router.get("/new")
def new_job(token: Caller, service: TheService, dataset: str = "", form: str = "", adds_to: str = "") -> Response:
    """Show the editor, with a first draft for a data set."""
    given = {"source": dataset, "form": form, "adds_to": adds_to}
    fields = Fields({name: value for name, value in given.items() if value})
    return page("new.html", **_drafted(service, token, fields))


@router.post("/draft")
def draft(fields: Form, token: Caller, service: TheService) -> Response:
    """Show the form and its text again, after a choice that changes which fields the form has."""
    return page("editor.html", **_drafted(service, token, fields))


@router.post("/write")
def write(fields: Form, token: Caller, service: TheService) -> Response:
    """Write the text again, and leave the form as it is, since it is being typed in."""
    return page("written.html", **_drafted(service, token, fields))


router.post("/graphs")(upload_graph)


@router.post("/check")
def check(fields: Form, token: Caller, service: TheService) -> Response:
    """Show what is wrong with the text, or its warnings."""
    return page("verdict.html", **_verdict(service, token, fields.get("job", "")))


@router.post("/quote")
async def quote(fields: Form, token: Caller, service: TheService) -> Response:
    """Show the cost of the job or study, with a new idempotency key for submitting it."""
    text = fields.get("job", "")
    verdict = await run_in_threadpool(_verdict, service, token, text)
    if not verdict["faults"]:
        ask = quote_study if verdict["noun"] == "study" else quote_job
        answer = await ask(token, _body(text), service)
        if isinstance(answer, Response):
            verdict["is_slow"] = True
        else:
            verdict |= {"quote": answer, "key": secrets.token_hex(16)}
    return page("verdict.html", **verdict)


@router.post("/submit")
def submit_text(fields: Form, token: Caller, service: TheService) -> Response:
    """Submit the job or study and go to its page. The key came with the quote, so pressing twice submits once."""
    asked = _body(fields.get("job", "")).job_or_study()
    key = fields.get("key", "").encode().hex()[:200] or None
    if isinstance(asked, Study):
        return go_to(f"/studies/{submit_analyses(service, asked, token, key, signed=None)}")
    return go_to(f"/jobs/{submit(service, asked, token, key, signed=None).id}")


def _body(text: str) -> Body:
    return Body(text.encode(), is_json=False)


def _drafted(service: Service, token: TokenRow, fields: Fields) -> dict[str, Any]:
    """Return the editor's template values: the form's choices, the text drafted from them, and its check."""
    datasets = list_datasets(service)
    if not datasets:
        return {"datasets": []}
    dataset = find_dataset(datasets, fields.get("source") or datasets[0].name)
    if fields.get("drafted", dataset.name) != dataset.name:
        fields = Fields([(name, value) for name, value in fields.items() if name in _KEPT_FOR_ANOTHER_DATASET])
    models = list_models(token, service)
    drafted = Draft(fields, dataset, {model.id: model.kind for model in [*models.items, *models.brought]})
    if drafted.faults:
        verdict = {"faults": [Fault(key, message) for key, message in dict.fromkeys(drafted.faults)]}
    else:
        verdict = _verdict(service, token, drafted.text)
    return {"datasets": datasets, "draft": drafted, "settings": settings, "choices": choices, **verdict}


def _verdict(service: Service, token: TokenRow, text: str) -> dict[str, Any]:
    """Return the template values of a text's faults, or else of what it is and of its warnings."""
    try:
        asked = _body(text).job_or_study()
        if isinstance(asked, Study):
            study = quotes.check_study(service, asked, token)
            summary = ", ".join(study.analyses)
            return {"faults": [], "noun": "study", "summary": summary, "warnings": study.all_warnings}
        checked = quotes.check(service, asked, token)
    except JobError as error:
        return {"faults": [_located(key, message) for key, message in error.faults]}
    return {"faults": [], "noun": "job", "summary": checked.job.title, "warnings": checked.warnings}


def _located(key: str, message: str) -> Fault:
    """Split off a message's pointer, unless the text has signs of its own that could be taken for its marks."""
    found = _POINTER.fullmatch(message)
    marks = re.findall("(?=(>>|<<))", message)
    if not found or marks != [">>", "<<"]:
        return Fault(key, message)
    excerpt = tuple(re.split(">>|<<", found[3]))
    return Fault(key, found[1], found[2], excerpt) if len(excerpt) == len(marks) + 1 else Fault(key, message)
