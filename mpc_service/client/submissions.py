"""The client's calls that take a job or a study from its submission to its result, one step each."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, overload
from urllib.parse import quote

from mpc_service.client.catalogue import JSON, CatalogueCalls
from mpc_service.client.connection import UnreachableError
from mpc_service.client.finished import Finished
from mpc_service.client.finished_study import FinishedStudy, verify_study
from mpc_service.contract import receipts
from mpc_service.contract.errors import InputError, ServiceError, required
from mpc_service.contract.job import signatures
from mpc_service.contract.results.result import Result
from mpc_service.contract.results.summary import MADE_UP
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.signed_jobs import departure
from mpc_service.contract.validation.study import Study, job_or_study, read_job_or_study, study_departure
from mpc_service.contract.wire.study_views import CheckedStudy, StudyPage, StudyQuote, StudyStatus
from mpc_service.contract.wire.views import UNFINISHED, Checked, JobPage, JobStatus, Quote

Written = Mapping[str, Any] | str | os.PathLike[str]
JobLike = Job | Study | Written
"""A job or a study, a dictionary of its keys, or the path of its file in YAML or JSON."""

_Status = TypeVar("_Status", JobStatus, StudyStatus)
_Page = TypeVar("_Page", JobPage, StudyPage)

_RECONNECT_SECONDS = 60  # How long to wait for a front end that went away while a job was followed.


class SubmissionCalls(CatalogueCalls):
    """The part of `Client` that submits, follows and fetches jobs and studies."""

    @overload
    def check(self, job: Job) -> Checked: ...

    @overload
    def check(self, job: Study) -> CheckedStudy: ...

    @overload
    def check(self, job: Written) -> Any: ...

    def check(self, job: JobLike) -> Checked | CheckedStudy:
        """Check a job or a study against the published schemas, without running it.

        Args:
            job: A `Job` or a `Study`, a dictionary of its keys, or the path of its file.

        Returns:
            The job, or each analysis, with its defaults filled in, and any warnings.

        Raises:
            JobError: It is invalid. Its `faults` name the wrong keys.
        """
        asked = self._prepare(job)
        if isinstance(asked, Study):
            return CheckedStudy.model_validate_json(self._ask("/v1/studies/checks", asked))
        return Checked.model_validate_json(self._ask("/v1/checks", asked))

    @overload
    def quote(self, job: Job) -> Quote: ...

    @overload
    def quote(self, job: Study) -> StudyQuote: ...

    @overload
    def quote(self, job: Written) -> Any: ...

    def quote(self, job: JobLike) -> Quote | StudyQuote:
        """Find what a job or a study would cost, without running it. This waits while the quote is worked out.

        Args:
            job: A `Job` or a `Study`, a dictionary of its keys, or the path of its file.

        Returns:
            Its communication rounds and bytes, estimates of its memory and time, and its privacy cost.
        """
        asked = self._prepare(job)
        if isinstance(asked, Study):
            return StudyQuote.model_validate_json(self._ask("/v1/studies/quotes", asked))
        return Quote.model_validate_json(self._ask("/v1/quotes", asked))

    @overload
    def submit(self, job: Job, key: bytes | None = None) -> JobStatus: ...

    @overload
    def submit(self, job: Study, key: bytes | None = None) -> StudyStatus: ...

    @overload
    def submit(self, job: Written, key: bytes | None = None) -> Any: ...

    def submit(self, job: JobLike, key: bytes | None = None) -> JobStatus | StudyStatus:
        """Submit a job or a study without waiting. Retries carry the same `Idempotency-Key`, so it is submitted once.

        Args:
            job: A `Job` or a `Study`, a dictionary of its keys, or the path of its file.
            key: The content of a file from `mpc-service keygen`, to sign it with.

        Returns:
            Its first status, which has its ID.
        """
        asked = self._prepare(job)
        is_study = isinstance(asked, Study)
        text = _as_json(asked)
        headers = JSON | {"Idempotency-Key": secrets.token_hex(16)}
        signed = None
        if key:
            signed = signatures.SignedJob.create(text, key, is_study)
            headers[signatures.HEADER] = signed.header
        path = "/v1/studies" if is_study else "/v1/jobs"
        try:
            answer = self._connection.call_with_retries("POST", path, content=text, headers=headers)
        except UnreachableError as error:
            raise UnreachableError(f"{error} Before you submit again, see in your jobs if this one arrived.") from None
        status = (StudyStatus if is_study else JobStatus).model_validate_json(answer)
        if signed and status.id != (signed.study_id if is_study else signed.job_id):
            raise ServiceError(f"The front end answered with {status.id}, which is another job. Do not trust it.")
        return status

    def jobs(self) -> Iterator[JobStatus]:
        """List your jobs, or everyone's if your token is an admin's.

        Yields:
            Each job's status, the newest job first.
        """
        for page in self._pages("/v1/jobs", JobPage):
            yield from page.items

    def status(self, job_id: str) -> JobStatus:
        """Ask how far a job has got.

        Args:
            job_id: The job's ID.

        Returns:
            Its state, approvals, progress and any error.
        """
        return JobStatus.model_validate_json(self._get(_job_path(job_id)))

    def follow(self, job_id: str) -> Iterator[JobStatus]:
        """Follow a job until it ends. If the front end goes away, this waits a minute for it to come back.

        Args:
            job_id: The job's ID.

        Returns:
            An iterator of the job's status at each change. The last is the one that it ended with.
        """
        return self._events(_job_path(job_id), JobStatus)

    def cancel(self, job_id: str) -> JobStatus:
        """Stop a job that has not ended.

        Args:
            job_id: The job's ID.

        Returns:
            Its status afterwards.
        """
        answer = self._connection.call_with_retries("POST", f"{_job_path(job_id)}/cancel")
        return JobStatus.model_validate_json(answer)

    def finished(self, job_id: str, fingerprint: str | None = None, job: Job | None = None) -> Finished:
        """Download the result of a job that succeeded, and verify it against the parties' signed receipts.

        Args:
            job_id: The job's ID. The receipts must be for this ID.
            fingerprint: The fingerprint that the result's roster must have.
            job: The job as you submitted it. If it is given, the parties must have run this job.

        Returns:
            The verified result, with the model if one was released.

        Raises:
            ServiceError: The result is not genuine.
        """
        content = self._get(f"{_job_path(job_id)}/result")
        plan, _, onnx = receipts.verify(content, fingerprint)
        difference = None
        if plan.id != job_id:
            difference = "the ID"
        elif job:
            difference = departure(job, plan)
        if difference:
            raise receipts.VerificationError(f"the parties ran a job that differs from yours in {difference}")
        return Finished(content, onnx, made_up=MADE_UP in plan.notes)

    def result(self, job_id: str) -> Result:
        """Download a job's result without verifying it, which trusts the front end. `finished` verifies it.

        Args:
            job_id: The job's ID.

        Returns:
            The result as the front end states it.
        """
        return Result.model_validate_json(self._get(f"{_job_path(job_id)}/result"))

    def verified_result(self, job_id: str, job: Job, fingerprint: str | None) -> tuple[Result, bytes]:
        """Download and verify a result as `finished` does, and give its two parts as they are.

        Args:
            job_id: The job's ID.
            job: The job that the parties must have run.
            fingerprint: The fingerprint that the result's roster must have, or None.

        Returns:
            The result, and the model in ONNX, which is empty if none was released.
        """
        finished = self.finished(job_id, fingerprint, job)
        return finished.result, finished.onnx

    def studies(self) -> Iterator[StudyStatus]:
        """List your studies, or everyone's if your token is an admin's.

        Yields:
            Each study's status, the newest study first.
        """
        for page in self._pages("/v1/studies", StudyPage):
            yield from page.items

    def study_status(self, study_id: str) -> StudyStatus:
        """Ask how far a study has got.

        Args:
            study_id: The study's ID.

        Returns:
            Its state, and the status of each analysis's job.
        """
        return StudyStatus.model_validate_json(self._get(_study_path(study_id)))

    def follow_study(self, study_id: str) -> Iterator[StudyStatus]:
        """Follow a study until all its analyses have ended, as `follow` does a job.

        Args:
            study_id: The study's ID.

        Returns:
            An iterator of the study's status at each change.
        """
        return self._events(_study_path(study_id), StudyStatus)

    def cancel_study(self, study_id: str) -> StudyStatus:
        """Stop the analyses of a study that have not ended. The others keep their results.

        Args:
            study_id: The study's ID.

        Returns:
            Its status afterwards.
        """
        answer = self._connection.call_with_retries("POST", f"{_study_path(study_id)}/cancel")
        return StudyStatus.model_validate_json(answer)

    def finished_study(
        self, study_id: str, fingerprint: str | None = None, study: Study | None = None
    ) -> FinishedStudy:
        """Download the result of a study that has ended, and verify each analysis against the parties' receipts.

        Args:
            study_id: The study's ID. The receipts must be for this ID.
            fingerprint: The fingerprint that each result's roster must have.
            study: The study as you submitted it. If it is given, the parties must have run its analyses.

        Returns:
            The verified results, and why any analysis has none.

        Raises:
            ServiceError: No analysis succeeded, or a result is not genuine.
        """
        content = self._get(f"{_study_path(study_id)}/result")
        verified = verify_study(content, fingerprint)
        if not verified:
            raise _failure_of(self.study_status(study_id))
        for name, (plan, _, _) in verified.items():
            part = required(plan.study)
            difference = "the ID" if part.id != study_id else None
            if study and not difference:
                difference = study_departure(study, study_id, part) or departure(study.job(name), plan)
            if difference:
                raise receipts.VerificationError(f"the parties ran {name} unlike your study, in {difference}")
        return FinishedStudy(content, verified)

    def _prepare(self, job: JobLike) -> Job | Study:
        """Parse a job or a study in any of its forms, and upload the ONNX files that it names."""
        return self.with_graph(*read(job))

    def _ask(self, path: str, asked: Job | Study) -> bytes:
        """Post a job or a study that is not to be run, again and again while the answer is not ready."""
        text = _as_json(asked)
        while not (answer := self._connection.call_with_retries("POST", path, content=text, headers=JSON)):
            self._clock.sleep(1)
        return answer

    def _pages(self, path: str, kind: type[_Page]) -> Iterator[_Page]:
        page = kind.model_validate_json(self._get(f"{path}?limit=100"))
        yield page
        while page.next is not None:
            page = kind.model_validate_json(self._get(f"{path}?limit=100&cursor={page.next}"))
            yield page

    def _events(self, path: str, kind: type[_Status]) -> Iterator[_Status]:
        last_heard = self._clock.monotonic()
        while True:
            try:
                for line in self._connection.lines(f"{path}/events"):
                    last_heard = self._clock.monotonic()
                    if not line.startswith("data:"):
                        continue
                    status = kind.model_validate_json(line.removeprefix("data:"))
                    yield status
                    if status.state not in UNFINISHED:
                        return
            except UnreachableError:
                if self._clock.monotonic() - last_heard > _RECONNECT_SECONDS:
                    raise
            self._clock.sleep(0.5)


def read(job: JobLike) -> tuple[Job | Study, Path]:
    """Parse a job or a study in any of its forms, and give the folder that its relative paths start from."""
    if isinstance(job, str | os.PathLike):
        return read_job_or_study(Path(job)), Path(job).parent
    return job if isinstance(job, Job | Study) else job_or_study(dict(job)), Path()


def _failure_of(status: StudyStatus) -> ServiceError:
    """Make the error of a study without any result, which gives each reason once."""
    names: dict[str, list[str]] = {}
    for name, job in status.analyses.items():
        names.setdefault(job.error.message if job.error else f"It was {job.state}.", []).append(name)
    lines = [f"{', '.join(own)}: {reason}" for reason, own in names.items()]
    is_input = all(job.error and job.error.kind == "input" for job in status.analyses.values())
    return (InputError if is_input else ServiceError)("\n".join(["No analysis succeeded.", *lines]))


def _as_json(asked: Job | Study) -> str:
    return json.dumps(asked.model_dump(mode="json", exclude_unset=True))


def _job_path(job_id: str) -> str:
    return f"/v1/jobs/{quote(job_id, safe='')}"


def _study_path(study_id: str) -> str:
    return f"/v1/studies/{quote(study_id, safe='')}"
