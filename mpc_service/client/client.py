"""The Python client: whole jobs and studies in one call, on top of the calls for each step."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from ruamel.yaml import YAML

from mpc_service.client import display
from mpc_service.client.catalogue import DEFAULT_URL
from mpc_service.client.connection import UnreachableError
from mpc_service.client.finished import Finished
from mpc_service.client.finished_study import FinishedStudy
from mpc_service.client.formula_drafts import formula_job, is_formula
from mpc_service.client.local_tables import as_files
from mpc_service.client.submissions import JobLike, SubmissionCalls, Written, read
from mpc_service.common.drafting import Choices, Drafter
from mpc_service.common.installation import require_full_install
from mpc_service.common.process import one_line
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job.parsing import validated
from mpc_service.contract.levels import Level
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.study import Study
from mpc_service.contract.wire.study_views import CheckedStudy, StudyStatus
from mpc_service.contract.wire.views import Dataset, JobStatus, Progress

if TYPE_CHECKING:
    from mpc_service.client.scorer import Scorer

__all__ = ["DEFAULT_URL", "Client", "JobLike", "UnreachableError"]


class Client(SubmissionCalls):
    """An analyst's connection to the front end of a consortium.

    `train` and `run` take a job from its submission to its verified result. The other methods do the same in steps, or
    ask what the front end has. Any of them raises `InputError` if trying again cannot help, `UnreachableError` if the
    front end does not answer, and their base class `ServiceError` for other failures.
    """

    @staticmethod
    @contextlib.contextmanager
    def local(
        tables: Mapping[str, Any],
        dataset: str = "data",
        *,
        unit: str | None = None,
        home: str | Path | None = None,
        party_options: Mapping[str, Mapping[str, Any]] | None = None,
        dealer: str | None = None,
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
            dealer: The party that deals in place of an outside dealer, or `"none"` for jobs that are only noisy sums.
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
        with (
            as_files(tables) as files,
            LocalMembers(files, dataset, kept_home, unit=unit, reading=options, dealer=dealer) as members,
        ):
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
        """Fit a formula, or train a model that predicts a column by running the job that `draft` gives.

        Args:
            label: The column to predict, or a formula such as `"ill ~ age + sex"`. A formula's regression is fitted to
                all rows, unless `data` has a `holdout`.
            kind: The kind of model, such as `"trees"`, `"mlp"` or `"language"`. The default is a regression that
                suits the label. For a formula, standard error says which.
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
        offered = self._dataset(dataset)
        if not is_formula(label, offered):
            job = _column_job(offered, Choices(label, kind, features, epsilon, positive))
        elif features is not None or positive is not None:
            raise InputError("A formula says what features and positive would, as in `grade == 3 ~ age`. Remove them.")
        else:
            job, notes = formula_job(label, kind, offered, epsilon, data or {})
            for note in notes:
                print(one_line(note), file=sys.stderr)
        job["data"] |= data or {}
        job["model"] |= model
        job["training"] = training or {}
        job["release"] = release
        return self.run(validated(Job, job), key=key, fingerprint=fingerprint, progress=progress)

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

    @overload
    def run(
        self, job: Job, *, key: bytes | None = None, fingerprint: str | None = None, progress: bool = True
    ) -> Finished: ...

    @overload
    def run(
        self, job: Study, *, key: bytes | None = None, fingerprint: str | None = None, progress: bool = True
    ) -> FinishedStudy: ...

    @overload
    def run(
        self, job: Written, *, key: bytes | None = None, fingerprint: str | None = None, progress: bool = True
    ) -> Any: ...

    def run(
        self, job: JobLike, *, key: bytes | None = None, fingerprint: str | None = None, progress: bool = True
    ) -> Finished | FinishedStudy:
        """Submit a job or a study, wait for it, and verify its result. A `KeyboardInterrupt` cancels it.

        Args:
            job: A `Job` or a `Study`, a dictionary of its keys, or the path of its file.
            key: The content of a file from `mpc-service keygen`, to sign the job with.
            fingerprint: The roster's fingerprint, as a party has told it to you. Without it, verification shows that
                the members of the result's roster signed it, but not who they are.
            progress: Whether to show progress on standard error.

        Returns:
            The verified result, with the model if one was released. For a study it has each analysis's
            `Finished` by name, and in `failures` why any other has none.

        Raises:
            JobError: The job is invalid. Its `faults` name the wrong keys.
            ServiceError: The job did not succeed, nor did any analysis of the study, or a result is not genuine.
        """
        prepared = self._prepare(job)
        if isinstance(prepared, Study):
            study_id = self.submit(prepared, key).id
            _wait(study_id, map(_as_one_job, self.follow_study(study_id)), self.cancel_study, progress)
            return self.finished_study(study_id, fingerprint, prepared)
        job_id = self.submit(prepared, key).id
        status = _wait(job_id, self.follow(job_id), self.cancel, progress)
        if status.error:
            error_type = InputError if status.error.kind == "input" else ServiceError
            raise error_type(status.error.message)
        if status.state != "succeeded":
            raise ServiceError(f"The job was {status.state}.")
        return self.finished(job_id, fingerprint, prepared)

    @overload
    def run_mock(self, job: Job, *, progress: bool = True) -> Finished: ...

    @overload
    def run_mock(self, job: Study, *, progress: bool = True) -> FinishedStudy: ...

    @overload
    def run_mock(self, job: Written, *, progress: bool = True) -> Any: ...

    def run_mock(self, job: JobLike, *, progress: bool = True) -> Finished | FinishedStudy:
        """Check a job or a study at the front end, and then run it on made-up tables on this machine.

        No party is asked. The tables follow from the published schemas alone. This needs the full `mpc-service`.

        Args:
            job: A `Job` or a `Study`, a dictionary of its keys, or the path of its file.
            progress: Whether to show progress on standard error.

        Returns:
            What `run` returns, marked as made up.
        """
        require_full_install("A mock run")
        from mpc_service.client.mock_members import MockMembers, with_roles

        asked, folder = read(job)
        checked = self.check(self.with_graph(asked, folder))
        planned = list(checked.analyses.values()) if isinstance(checked, CheckedStudy) else [checked]
        outside = [node.name for node in self.nodes() if node.role == "dealer"]
        if isinstance(asked, Study):
            analyses = {
                name: with_roles(analysis, own, outside)
                for (name, analysis), own in zip(asked.analyses.items(), planned, strict=True)
            }
            # The study that it adds to is at the real front end alone.
            asked = asked.model_copy(update={"analyses": analyses, "adds_to": None, "compute": None})
        else:
            asked = validated(Job, with_roles(asked.model_dump(exclude_unset=True), planned[0], outside))
        roles = [own.roles for own in planned if own.roles]
        core = [name for own in roles for name in [*own.holders, own.dealer] if name and name not in outside]
        with (
            tempfile.TemporaryDirectory(prefix="mpc-mock-") as tables,
            MockMembers(self.datasets(), [own.job for own in planned], Path(tables), core) as members,
        ):
            mock = Client(members.url, members.token)
            return mock.run(mock.with_graph(asked, folder), progress=progress)

    def scorer(self, endpoint_id: str, *, key: bytes | None = None, fingerprint: str | None = None) -> "Scorer":
        """Connect to a scoring endpoint, at which a secret model scores rows that no member sees.

        Args:
            endpoint_id: The ID of a job with `task: serve` that has succeeded.
            key: The content of a file from `mpc-service keygen`, if the job lists its public part for you.
            fingerprint: The roster's fingerprint, as a party has told it to you. Without it, you have only the front
                end's word that the keys which your rows are encrypted to are the holders'.

        Returns:
            The model, with `predict`, `predict_proba`, `explain` and `lookup`.
        """
        from mpc_service.client.scorer import open_scorer  # Importing onnx would double every command's start.

        return open_scorer(self._connection, endpoint_id, key, fingerprint)

    def write_mock(self, folder: str | os.PathLike[str], dataset: str | None = None) -> list[Path]:
        """Write a made-up table for each party, from the published schemas alone.

        Args:
            folder: Where to write them. It must be new, be empty, or hold earlier made-up tables.
            dataset: The data set's name. The default is all of them, each in a folder of its own if there are several.

        Returns:
            The tables' files, each named after its party.
        """
        from mpc_service.client.mock_tables import write_tables

        datasets = [self._dataset(dataset)] if dataset else self.datasets()
        if not datasets:
            raise InputError("No party offers a data set yet. Ask the owners to run `mpc-party data add`.")
        return [file for files in write_tables(datasets, Path(folder)).values() for file in files.values()]


def _column_job(dataset: Dataset, choices: Choices) -> dict[str, Any]:
    """Draft the job that predicts a column."""
    job: dict[str, Any] = YAML(typ="safe", pure=True).load(Drafter(dataset, choices.label).text(choices))
    features = job["data"].get("features")
    if choices.features is None and features is not None and not any(map(_needs_declaring, features.values())):
        del job["data"]["features"]  # The front end then chooses, and its warnings name what it leaves out.
    return job


def _needs_declaring(feature: dict[str, Any]) -> bool:
    return feature["type"] in ("text", "image")


def _wait(own_id: str, statuses: Iterator[JobStatus], cancel: Callable[[str], object], progress: bool) -> JobStatus:
    """Return the last of a job's or a study's statuses. An interrupt cancels it."""
    try:
        return display.show_progress(statuses) if progress else list(statuses)[-1]
    except KeyboardInterrupt:
        cancel(own_id)
        raise
    except UnreachableError as error:
        raise UnreachableError(f"{error} {own_id} may go on: ask for that, and do not submit it again.") from None


def _as_one_job(study: StudyStatus) -> JobStatus:
    """Give a study's progress the form of a job's, with the current analysis as its stage."""
    jobs = study.analyses
    job = study.current or list(jobs.values())[-1]
    progress = job.progress or Progress(stage="", done=0, total=0)
    changes = {
        "id": study.id,
        "progress": progress.model_copy(update={"stage": study.stage}),
        "interruptions": [cause for own in jobs.values() for cause in own.interruptions],
    }
    return job.model_copy(update=changes)
