"""A study as an analyst writes it, the job that each of its analyses stands for, and what a signature binds a plan to.

docs/studies.md describes each key.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import to_json

from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.fields import Section, added_key
from mpc_service.contract.job.parsing import load_document, parse, read_document, validated
from mpc_service.contract.job.sections import Compute, Privacy, Purpose, Title
from mpc_service.contract.members.roster import Name
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.plan.study_part import Heading, StudyBudget, StudyPart
from mpc_service.contract.privacy.study_budget import DEFAULT_DELTA, Part, divide
from mpc_service.contract.tasks import TASKS
from mpc_service.contract.validation.draft import EXAMPLE, Job, parse_job
from mpc_service.contract.validation.shared_data import Written, data_of, unused_keys
from mpc_service.contract.validation.signed_jobs import departure

Made = TypeVar("Made")

STUDY_EXAMPLE: dict[str, Any] = {
    "title": "Pain and illness",
    "data": EXAMPLE["data"],
    "analyses": {
        "ages": {"task": "statistics", "statistics": {"age": {"kind": "mean", "column": "age"}}},
        "adjusted": {"model": {"kind": "logistic"}},
    },
}


def _as_json(given: object) -> object:
    """Give a section or plain data as its JSON would, so that a study means the same once it is sent."""
    if isinstance(given, BaseModel):
        return given.model_dump(mode="json", exclude_unset=True)
    try:
        return json.loads(to_json(given))
    except (TypeError, ValueError):
        raise ValueError("write this with only text, numbers, lists and keys") from None


Keys = Annotated[Written, BeforeValidator(_as_json)]


class _OwnPrivacy(Section):
    """What an analysis may say of privacy. The rest is the study's, so that the analyses' guarantees compose."""

    epsilon: Annotated[float, Field(ge=0.01, le=50)] | None = None
    rows_per_unit: Annotated[int, Field(ge=1, le=1000)] | None = None


class Study(Section):
    """Several analyses that are asked for, approved and reported together."""

    model_config = ConfigDict(json_schema_extra={"examples": [STUDY_EXAMPLE]})

    title: Title | None = None
    purpose: Purpose | None = None
    reference: Title | None = Field(None, description="An ethics or contract number.")
    data: Keys = Field({}, description="The keys of a job's `data` that the analyses share.")
    analyses: Annotated[dict[Name, Keys], Field(min_length=1, max_length=limits.ANALYSES)] = Field(
        description="Jobs by name. The `data` of each adds to the shared one."
    )
    privacy: Privacy | None = Field(None, description="One budget, which is divided among the analyses.")
    adds_to: Name | None = Field(None, description="The ID of the approved study that these analyses are added to.")
    compute: Compute | None = added_key()  # The roles of each analysis that names none of its own.

    def job(self, name: str) -> Job:
        """Give the job that one analysis stands for. Its faults are keyed as in a job of its own."""
        analysis = self.analyses[name]
        written = analysis | {"data": data_of(self.data, analysis)}
        if self.compute:
            written.setdefault("compute", self.compute.model_dump())
        if self.privacy:
            own = self._own_privacy(name).model_dump(exclude_none=True)
            written["privacy"] = self.privacy.model_dump() | own | self.privacy_parts()[name]._asdict()
        elif analysis.get("privacy"):
            raise JobError(("privacy", "a study has one budget; give privacy beside analyses, and here a part of it"))
        return validated(Job, written)

    def jobs(self) -> dict[str, Job]:
        """Give every analysis's job, or raise one `JobError` with the faults of them all."""
        return self.for_each(self.job)

    def for_each(self, make: Callable[[str], Made]) -> dict[str, Made]:
        """Call `make` with each analysis's name, and raise the faults of all together, keyed `analyses.NAME.KEY`."""
        made: dict[str, Made] = {}
        faults: dict[str, tuple[tuple[str, str], ...]] = {}
        for name in self.analyses:
            try:
                made[name] = make(name)
            except JobError as error:
                faults[name] = error.faults
        if faults:
            keyed = [(self._key(name, fault, faults), fault[1]) for name, own in faults.items() for fault in own]
            raise JobError(*dict.fromkeys(keyed))
        return made

    def part(self, study_id: str, analysis: str, parties: Mapping[str, list[str]]) -> StudyPart:
        """Give what an analysis's plan says of this study. `parties` are the signers of each analysis's plan."""
        return StudyPart(id=study_id, analysis=analysis, analyses=dict(parties), budget=self.budget, **self.heading)

    @property
    def heading(self) -> dict[str, Any]:
        """What the study says of itself, by the keys of a `Heading`."""
        return self.model_dump(include=set(Heading.model_fields))

    @property
    def budget(self) -> StudyBudget | None:
        """What the analyses may spend together, if the study is private."""
        if not self.privacy:
            return None
        needs_delta = any(part.delta for part in self.privacy_parts().values())
        return StudyBudget(epsilon=self.privacy.epsilon, delta=self.privacy.delta or needs_delta * DEFAULT_DELTA)

    def privacy_parts(self) -> dict[str, Part]:
        """Give each analysis's part of the study's budget. There are none without `privacy`."""
        if not self.privacy:
            return {}
        stated = self.for_each(lambda name: self._own_privacy(name).epsilon)
        return divide(self.privacy, stated, [name for name, own in self.analyses.items() if own.get("model")])

    def notes(self) -> list[str]:
        """Announce what the study leaves to a default, where that can move an answer."""
        notes = []
        for key in ("weights", "incomplete"):
            if without := self._without_use(key):
                notes.append(f"The shared data.{key} does not apply to {', '.join(without)}, whose task cannot use it.")
        if parts := self.privacy_parts():
            listed = "; ".join(
                f"{name} has epsilon {epsilon:g}" + (f" and delta {delta:g}" if delta else "")
                for name, (epsilon, delta) in parts.items()
            )
            notes.append(
                f"The study's privacy budget is divided: {listed}. An analysis's own privacy.epsilon sets its part."
            )
        return notes

    def _own_privacy(self, name: str) -> _OwnPrivacy:
        analysis = self.analyses[name]
        task = TASKS.get(str(analysis.get("task")))
        if task and "privacy" in task.unused_keys:
            raise JobError(("task", f"{task.name} is outside the study's privacy guarantee; submit it as a job"))
        given = analysis.get("privacy") or {}
        for key in given if isinstance(given, dict) else []:
            if key in Privacy.model_fields and key not in _OwnPrivacy.model_fields:
                raise JobError((f"privacy.{key}", "this is for the whole study; move it to the study's privacy"))
        try:
            return validated(_OwnPrivacy, given)
        except JobError as error:
            raise JobError(*((_under("privacy", key), message) for key, message in error.faults)) from None

    def _without_use(self, key: str) -> list[str]:
        return [name for name, analysis in self.analyses.items() if key in unused_keys(self.data, analysis)]

    def _key(self, name: str, fault: tuple[str, str], faults: Mapping[str, tuple[tuple[str, str], ...]]) -> str:
        """Key a fault under its analysis, or once under the shared key if every analysis has it from there."""
        section, _, rest = fault[0].partition(".")
        is_shared = section == "data" and rest.partition(".")[0] in self.data
        is_shared = is_shared or (section == "compute" and not any("compute" in own for own in self.analyses.values()))
        if is_shared and len(self.analyses) > 1 and all(fault in faults.get(other, ()) for other in self.analyses):
            return fault[0]
        return _under(f"analyses.{name}", fault[0])

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if len(self.model_dump_json().encode()) * len(self.analyses) > limits.STUDY_BYTES:
            message = f"the study's length times their number passes {limits.STUDY_BYTES:,} bytes; split the study"
            raise JobError(("analyses", message))
        if len({name.lower() for name in self.analyses}) < len(self.analyses):  # Each names a folder of results.
            raise JobError(("analyses", "two names differ only in letter case; rename one"))
        if self.privacy and self.adds_to:
            raise JobError(("adds_to", "a study's privacy budget cannot be added to; submit this as a new study"))
        for key, value in self.data.items():
            if value and len(self._without_use(key)) == len(self.analyses):
                raise JobError((f"data.{key}", "no analysis has a use for this; remove it"))
        self.privacy_parts()
        return self


def _under(section: str, key: str) -> str:
    return section if key == "job" else f"{section}.{key}"


def job_or_study(document: object) -> Job | Study:
    """Validate plain data as a study if it has `analyses`, and otherwise as a job."""
    if isinstance(document, dict) and "analyses" in document:
        return validated(Study, document)
    return validated(Job, document)


def parse_job_or_study(content: bytes, is_json: bool) -> Job | Study:
    """Read a job or a study from JSON or YAML."""
    return job_or_study(load_document(content, is_json))


def read_job_or_study(path: Path) -> Job | Study:
    """Read a job or a study from a file, whose suffix decides between JSON and YAML."""
    return job_or_study(read_document(path, "job"))


def jobs_of(asked: Job | Study) -> list[Job]:
    """List the jobs of a study, or give a job as a list of one."""
    return list(asked.jobs().values()) if isinstance(asked, Study) else [asked]


def signed_job_of(plan: Plan) -> Job | None:
    """Return the job that the analyst signed, alone or in a study, or None if the plan is not signed.

    Raises `InputError` if the plan departs from that job, or if its ID or its place in a study is not as it must be.
    The caller checks whose signature it is.
    """
    part = plan.study
    signed = plan.signed
    if part and (plan.id != part.job_id or part.analyses.get(part.analysis) != list(plan.topology.signers)):
        raise InputError("the plan's ID or parties are not those that its study gives it; do not trust the front end")
    if not signed:
        return None
    if signed.is_study != bool(part):
        raise _changed("whether this is part of a study")
    if part:
        study = parse(Study, signed.text.encode(), is_json=True)
        if changed := study_departure(study, signed.study_id, part):
            raise _changed(changed)
        job = study.job(part.analysis)
    else:
        job = parse_job(signed.text.encode(), is_json=True)
    if changed := departure(job, plan):
        raise _changed(changed)
    if not part and plan.id != signed.job_id:
        raise _changed("the ID")
    return job


def study_departure(study: Study, study_id: str, part: StudyPart) -> str | None:
    """Name the first thing that a plan says of its study and that the study does not, or return None."""
    if list(part.analyses) != list(study.analyses) or part.analysis not in study.analyses:
        return "the study's analyses"
    expected = study.part(study_id, part.analysis, part.analyses)
    for key, value in expected:
        if getattr(part, key) != value:
            return f"the study's {'ID' if key == 'id' else key}"
    for name, analysis in study.analyses.items():
        data = data_of(study.data, analysis)
        named = data.get("parties") if isinstance(data, dict) else None
        if isinstance(named, list) and any(party not in part.analyses[name] for party in named):
            return f"analyses.{name}.data.parties"
    return None


def _changed(what: str) -> InputError:
    return InputError(f"the front end changed {what} after the job was signed; do not trust it")
