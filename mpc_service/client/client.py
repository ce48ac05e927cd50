"""The Python client: the REST routes, and whole jobs in one call."""

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import TypeAdapter
from ruamel.yaml import YAML

from mpc_service.client import display
from mpc_service.client.connection import Connection, UnreachableError
from mpc_service.client.finished import Finished
from mpc_service.client.local_tables import as_files
from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.common.drafting import Choices, Drafter
from mpc_service.common.installation import require_full_install
from mpc_service.contract import limits, receipts
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job import signatures
from mpc_service.contract.job.contributions import Terms, Upload
from mpc_service.contract.job.parsing import near, read_section_file, validated
from mpc_service.contract.levels import Level
from mpc_service.contract.results.result import Result
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.signed_jobs import departure
from mpc_service.contract.wire.views import (
    UNFINISHED,
    Checked,
    Dataset,
    Invitations,
    JobPage,
    JobStatus,
    ModelPage,
    Node,
    Quote,
    StoredModel,
)

__all__ = ["DEFAULT_URL", "Client", "UnreachableError"]

JobLike = Job | Mapping[str, Any] | str | os.PathLike[str]
"""A job, a dictionary of its keys, or the path of its file in YAML or JSON."""

DEFAULT_URL = "http://127.0.0.1:8000"
_RECONNECT_SECONDS = 60  # How long to wait for a front end that went away while a job was followed.
_JSON = {"Content-Type": "application/json"}


class Client:
    """An analyst's connection to the front end of a consortium.

    `train` and `run` take a job from its submission to its verified result. The other methods do the same in steps, or
    ask what the front end has. Any of them raises `InputError` if trying again cannot help, `UnreachableError` if the
    front end does not answer, and their base class `ServiceError` for other failures.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        ca: Path | None = None,
        also: str | None = None,
        *,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """Prepare the connection. Nothing is sent until a method is called.

        Args:
            url: The front end's URL, which must use HTTPS unless it is on this machine. The default is
                `MPC_SERVICE_URL`, or else `http://127.0.0.1:8000`.
            token: A bearer token from the front end's operator. The default is `MPC_SERVICE_TOKEN`.
            ca: A file of certificates to trust in place of the system's, such as the front end's `certificate.pem`.
                The default is `MPC_SERVICE_CA`.
            also: One more certificate to trust, as PEM text.
            clock: What times the pauses between retries. Only tests need another.
        """
        if token is None:
            token = os.environ.get("MPC_SERVICE_TOKEN")
            if not token:
                raise InputError("Give a token, or set MPC_SERVICE_TOKEN. `mpc-service up` and `token` print one.")
        if url is None:
            url = os.environ.get("MPC_SERVICE_URL", DEFAULT_URL)
        ca_file = ca or os.environ.get("MPC_SERVICE_CA")
        self._connection = Connection(url, token, Path(ca_file) if ca_file else None, also, clock)
        self._clock = clock

    @staticmethod
    @contextlib.contextmanager
    def local(
        tables: Mapping[str, Any],
        dataset: str = "data",
        *,
        unit: str | None = None,
        home: str | Path | None = None,
        party_options: Mapping[str, Mapping[str, Any]] | None = None,
        **reading: Any,
    ) -> Iterator["Client"]:
        """Run a whole consortium on this machine for the length of a `with` block.

        Every member is a process with its own key, and the parties approve every job. What they are unsure of in their
        tables is printed to standard error. This needs the full `mpc-service`, not `mpc-service-client`.

        Args:
            tables: For each party's name, its data: a DataFrame, a dictionary of arrays, or the path of a file. A
                DataFrame's named index becomes a column.
            dataset: The name that the parties offer their data under.
            unit: The column that identifies the privacy unit of differentially private jobs. The default is the row.
            home: A folder in which to keep the members' state and logs. Without it, nothing is kept.
            party_options: For a party's name, reading options that are for it alone.
            **reading: The options of `mpc-party data add`, such as `missing="?"` or `type={"race": "category"}`. Each
                applies to every party that has the column.

        Yields:
            A client with an admin's token.
        """
        require_full_install("Client.local")
        from mpc_service.client.local_members import LocalMembers
        from mpc_service.client.local_reading import LocalReading

        kept_home = Path(home) if home else None
        options = LocalReading(reading, party_options or {})
        with as_files(tables) as files, LocalMembers(files, dataset, kept_home, unit=unit, reading=options) as members:
            members.print_review()
            yield Client(members.url, members.token)

    def train(
        self,
        label: str,
        kind: str | None = None,
        *,
        dataset: str | None = None,
        features: list[str] | None = None,
        epsilon: float | None = None,
        positive: Level | None = None,
        data: Mapping[str, Any] | None = None,
        training: Mapping[str, Any] | None = None,
        release: str | list[str] = "analyst",
        key: bytes | None = None,
        fingerprint: str | None = None,
        progress: bool = True,
        **model: Any,
    ) -> Finished:
        """Train a model that predicts a column, by running the job that `draft` gives.

        Args:
            label: The column to predict.
            kind: The kind of model, such as `"trees"` or `"mlp"`. The default is a regression that suits the label.
            dataset: The data set's name, which is needed if the parties offer more than one.
            features: The columns to learn from. By default the front end chooses them.
            epsilon: Train with differential privacy at this epsilon.
            positive: Which of a binary label's two values is the positive class.
            data: Keys that are added to the job's `data`, such as `holdout`.
            training: The job's `training`, such as `epochs`.
            release: Who gets the model, as the job's `release`. With `"none"`, it stays as secret shares.
            key: A key to sign the job with, as for `run`.
            fingerprint: The fingerprint that the result's roster must have, as for `run`.
            progress: Whether to show progress on standard error.
            **model: Keys that are added to the job's `model`, such as `hidden=[32]`.

        Returns:
            The verified result, with the model if it was released.
        """
        text = self.draft(label, kind, dataset=dataset, features=features, epsilon=epsilon, positive=positive)
        job = YAML(typ="safe", pure=True).load(text)
        has_encoder = any("encoder" in feature for feature in job["data"]["features"].values())
        if features is None and not has_encoder:
            del job["data"]["features"]  # The front end then chooses, and its warnings name what it leaves out.
        job["data"] |= data or {}
        job["model"] |= model
        job["training"] = training or {}
        job["release"] = release
        return self.run(job, key=key, fingerprint=fingerprint, progress=progress)

    def draft(
        self,
        label: str,
        kind: str | None = None,
        *,
        dataset: str | None = None,
        features: list[str] | None = None,
        epsilon: float | None = None,
        positive: Level | None = None,
    ) -> str:
        """Write a training job from the schemas that the parties have published, without running it.

        Args:
            label: The column to predict.
            kind: The kind of model. The default is a regression that suits the label.
            dataset: The data set's name, which is needed if the parties offer more than one.
            features: The columns to learn from. The default is those on which the parties' schemas agree.
            epsilon: Train with differential privacy at this epsilon.
            positive: Which of a binary label's two values is the positive class. The default is the later in order.

        Returns:
            The job in YAML.
        """
        choices = Choices(label, kind, features, epsilon, positive)
        return Drafter(self._dataset(dataset), label).text(choices)

    def run(
        self, job: JobLike, *, key: bytes | None = None, fingerprint: str | None = None, progress: bool = True
    ) -> Finished:
        """Submit a job, wait for it, and verify its result. A `KeyboardInterrupt` cancels the job.

        Args:
            job: A `Job`, a dictionary of its keys, or the path of its file.
            key: The content of a file from `mpc-service keygen`, to sign the job with.
            fingerprint: The roster's fingerprint, as a party has told it to you. Without it, verification shows that
                the members of the result's roster signed it, but not who they are.
            progress: Whether to show progress on standard error.

        Returns:
            The verified result, with the model if one was released.

        Raises:
            JobError: The job is invalid. Its `faults` name the wrong keys.
            ServiceError: The job did not succeed, or its result is not genuine.
        """
        prepared = self._prepare(job)
        job_id = self.submit(prepared, key).id
        try:
            statuses = self.follow(job_id)
            status = display.show_progress(statuses) if progress else list(statuses)[-1]
        except KeyboardInterrupt:
            self.cancel(job_id)
            raise
        except UnreachableError as error:
            raise UnreachableError(f"{error} {job_id} may go on: ask for that, and do not submit it again.") from None
        if status.error:
            error_type = InputError if status.error.kind == "input" else ServiceError
            raise error_type(status.error.message)
        if status.state != "succeeded":
            raise ServiceError(f"The job was {status.state}.")
        return self.finished(job_id, fingerprint, prepared)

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
        return Finished(content, onnx)

    def submit(self, job: JobLike, key: bytes | None = None) -> JobStatus:
        """Submit a job without waiting for it. Retries carry the same `Idempotency-Key`, so it is submitted once.

        Args:
            job: A `Job`, a dictionary of its keys, or the path of its file.
            key: The content of a file from `mpc-service keygen`, to sign the job with.

        Returns:
            The job's first status, which has its ID.
        """
        text = self._job_json(job)
        headers = _JSON | {"Idempotency-Key": secrets.token_hex(16)}
        signed = None
        if key:
            signed = signatures.SignedJob.create(text, key)
            headers[signatures.HEADER] = signed.header
        try:
            answer = self._connection.call_with_retries("POST", "/v1/jobs", content=text, headers=headers)
        except UnreachableError as error:
            raise UnreachableError(f"{error} Before you submit again, see in your jobs if this one arrived.") from None
        status = JobStatus.model_validate_json(answer)
        if signed and status.id != signed.job_id:
            raise ServiceError(f"The front end answered with {status.id}, which is another job. Do not trust it.")
        return status

    def check(self, job: JobLike) -> Checked:
        """Check a job against the published schemas, without running it.

        Args:
            job: A `Job`, a dictionary of its keys, or the path of its file.

        Returns:
            The job with its defaults filled in, and any warnings.

        Raises:
            JobError: The job is invalid. Its `faults` name the wrong keys.
        """
        text = self._job_json(job)
        answer = self._connection.call_with_retries("POST", "/v1/checks", content=text, headers=_JSON)
        return Checked.model_validate_json(answer)

    def quote(self, job: JobLike) -> Quote:
        """Find what a job would cost, without running it. This waits while the quote is worked out.

        Args:
            job: A `Job`, a dictionary of its keys, or the path of its file.

        Returns:
            The job's communication rounds and bytes, estimates of its memory and time, and its privacy cost.
        """
        text = self._job_json(job)
        while True:
            answer = self._connection.call_with_retries("POST", "/v1/quotes", content=text, headers=_JSON)
            if answer:
                return Quote.model_validate_json(answer)
            self._clock.sleep(1)

    def jobs(self) -> Iterator[JobStatus]:
        """List your jobs, or everyone's if your token is an admin's.

        Yields:
            Each job's status, the newest job first.
        """
        cursor = ""
        while True:
            page = JobPage.model_validate_json(self._get(f"/v1/jobs?limit=100{cursor}"))
            yield from page.items
            if page.next is None:
                return
            cursor = f"&cursor={page.next}"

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

        Yields:
            The job's status at each change. The last is the one that it ended with.
        """
        last_heard = self._clock.monotonic()
        while True:
            try:
                for line in self._connection.lines(f"{_job_path(job_id)}/events"):
                    last_heard = self._clock.monotonic()
                    if not line.startswith("data:"):
                        continue
                    status = JobStatus.model_validate_json(line.removeprefix("data:"))
                    yield status
                    if status.state not in UNFINISHED:
                        return
            except UnreachableError:
                if self._clock.monotonic() - last_heard > _RECONNECT_SECONDS:
                    raise
            self._clock.sleep(0.5)

    def cancel(self, job_id: str) -> JobStatus:
        """Stop a job that has not ended.

        Args:
            job_id: The job's ID.

        Returns:
            Its status afterwards.
        """
        answer = self._connection.call_with_retries("POST", f"{_job_path(job_id)}/cancel")
        return JobStatus.model_validate_json(answer)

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

    def onnx(self, model_id: str) -> bytes:
        """Download a released model without verifying it, which trusts the front end. `finished` verifies it.

        Args:
            model_id: The model's ID.

        Returns:
            The content of an ONNX file.
        """
        return self._get(f"{_model_path(model_id)}/onnx")

    def models(self) -> list[StoredModel]:
        """List the models that a job can name as `model.id`.

        Returns:
            Those that parties offer, and then your own, the newest first.
        """
        page = ModelPage.model_validate_json(self._get("/v1/models?limit=200"))
        models = [*page.brought, *page.items]
        while page.next is not None:
            page = ModelPage.model_validate_json(self._get(f"/v1/models?limit=200&cursor={page.next}"))
            models.extend(page.items)
        return models

    def delete_model(self, model_id: str) -> StoredModel:
        """Remove a model from the front end, so that no new job can use it.

        Args:
            model_id: The model's ID.

        Returns:
            The model's entry. Its `holders` keep their shares until they erase them themselves.
        """
        return StoredModel.model_validate_json(self._connection.call("DELETE", _model_path(model_id)))

    def with_graph(self, job: Job, folder: Path) -> Job:
        """Upload the ONNX file that a job names as `model.file`, if it names one. `run` and `submit` do this for you.

        Args:
            job: The job.
            folder: The folder that a relative path starts from.

        Returns:
            The job, with the file's hash in place of its path.
        """
        if not job.model or not job.model.file or job.model.file.startswith("sha256:"):
            return job
        path = folder / job.model.file
        try:
            with path.open("rb") as file:
                content = file.read(limits.GRAPH_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read the network {path}: {error.strerror}. Check model.file.") from None
        headers = {"Content-Type": "application/octet-stream"}
        self._connection.call_with_retries("POST", "/v1/graphs", content=content, headers=headers)
        model = job.model.model_copy(update={"file": f"sha256:{hashlib.sha256(content).hexdigest()}"})
        return job.model_copy(update={"model": model})

    def nodes(self) -> list[Node]:
        """List the consortium's nodes. The answer is about this moment, so a failed call is not retried.

        Returns:
            Each node's name, role and version, and whether it is online.
        """
        return TypeAdapter(list[Node]).validate_json(self._connection.call("GET", "/v1/parties"))

    def datasets(self) -> list[Dataset]:
        """List the data sets that the parties offer.

        Returns:
            Each data set's name, with the schema that each of its parties has published.
        """
        return TypeAdapter(list[Dataset]).validate_json(self._get("/v1/datasets"))

    def invite(self, terms: Terms, count: int, rows: int, days: float) -> Invitations:
        """Make invitations, each of which lets a contributor upload rows once. This takes an admin's token.

        Args:
            terms: The data set, the parties that hold the shares, and the columns that are asked for.
            count: How many invitations to make.
            rows: The maximum number of rows in each upload.
            days: How long the invitations are valid.

        Returns:
            The invitations' codes, with their expiry and the roster.
        """
        path = f"/v1/invitations?count={count}&rows={rows}&days={days:f}"
        answer = self._connection.call("POST", path, content=terms.model_dump_json(), headers=_JSON)
        return Invitations.model_validate_json(answer)

    def contribute(self, upload: Upload) -> None:
        """Send a contributor's rows, which count once however often they arrive. The token must be an invitation's.

        Args:
            upload: The rows as secret shares, each encrypted for its party.
        """
        text = upload.model_dump_json()
        self._connection.call_with_retries("POST", "/v1/contributions", content=text, headers=_JSON)

    def _dataset(self, name: str | None) -> Dataset:
        """Find a data set by its name or, without one, the only data set."""
        offered = {dataset.name: dataset for dataset in self.datasets()}
        if not name and len(offered) == 1:
            (name,) = offered
        if name and name in offered:
            return offered[name]
        fault = f"No party offers {name!r}{near(name, offered)}" if name else "Name the data set"
        raise InputError(f"{fault}. Choose from: {', '.join(offered) or 'none yet'}.")

    def _prepare(self, job: JobLike) -> Job:
        """Parse a job in any of its forms, and upload the ONNX file that it names."""
        if isinstance(job, str | os.PathLike):
            path = Path(job)
            return self.with_graph(read_section_file(path, Job), path.parent)
        if not isinstance(job, Job):
            job = validated(Job, dict(job))
        return self.with_graph(job, Path())

    def _job_json(self, job: JobLike) -> str:
        return json.dumps(self._prepare(job).model_dump(mode="json", exclude_unset=True))

    def _get(self, path: str) -> bytes:
        return self._connection.call_with_retries("GET", path)


def _job_path(job_id: str) -> str:
    return f"/v1/jobs/{quote(job_id, safe='')}"


def _model_path(model_id: str) -> str:
    return f"/v1/models/{quote(model_id, safe='')}"
