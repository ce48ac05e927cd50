"""The client's calls about what a front end has: its nodes, data sets, models and contributions."""

import hashlib
import os
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from pydantic import TypeAdapter

from mpc_service.client.connection import Connection
from mpc_service.common.clock import SYSTEM_CLOCK, Clock
from mpc_service.contract import limits
from mpc_service.contract.errors import InputError, JobError
from mpc_service.contract.job.base_models import KNOWN_BASES
from mpc_service.contract.job.contributions import Terms, Upload
from mpc_service.contract.job.parsing import near, validated
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.validation.study import Study
from mpc_service.contract.wire.views import Dataset, Invitations, ModelPage, Node, StoredModel

Asked = TypeVar("Asked", bound=Job | Study)

DEFAULT_URL = "http://127.0.0.1:8000"
JSON = {"Content-Type": "application/json"}


class CatalogueCalls:
    """The part of `Client` that connects to a front end, and asks about all but jobs and studies."""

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

    def onnx(self, model_id: str) -> bytes:
        """Download a released model without verifying it, which trusts the front end. `finished` verifies it.

        Args:
            model_id: The model's ID.

        Returns:
            The content of an ONNX file.
        """
        return self._get(f"{_model_path(model_id)}/onnx")

    def adapter(self, model_id: str) -> bytes:
        """Download a language model's adapter without verifying it, which trusts the front end.

        Args:
            model_id: The model's ID.

        Returns:
            A ZIP archive of its folder `adapter`.
        """
        return self._get(f"{_model_path(model_id)}/adapter")

    def delete_model(self, model_id: str) -> StoredModel:
        """Remove a model from the front end, so that no new job can use it.

        Args:
            model_id: The model's ID.

        Returns:
            The model's entry. Its `holders` keep their shares until they erase them themselves.
        """
        return StoredModel.model_validate_json(self._connection.call("DELETE", _model_path(model_id)))

    def with_graph(self, job: Asked, folder: Path) -> Asked:
        """Upload the ONNX files that a job or a study names, and pin its base models. `run` and `submit` do this.

        Args:
            job: The job or the study.
            folder: The folder that a relative path starts from.

        Returns:
            The same, with each file's hash in place of its path, and with a `model.pin` for each `model.base`.
        """
        if isinstance(job, Study):
            analyses = dict(job.analyses)
            for name, analysis in job.analyses.items():
                model = analysis.get("model")
                if isinstance(model, dict):
                    analyses[name] = analysis | {"model": model | self._named_by_hash(model, folder)}
            return job.model_copy(update={"analyses": analyses})
        if not isinstance(job, Job) or not job.model:
            return job
        given = job.model.model_dump(exclude_unset=True)
        settings = validated(type(job.model), given | self._named_by_hash(given, folder))
        return job.model_copy(update={"model": settings})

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
        answer = self._connection.call("POST", path, content=terms.model_dump_json(), headers=JSON)
        return Invitations.model_validate_json(answer)

    def contribute(self, upload: Upload) -> None:
        """Send a contributor's rows, which count once however often they arrive. The token must be an invitation's.

        Args:
            upload: The rows as secret shares, each encrypted for its party.
        """
        text = upload.model_dump_json()
        self._connection.call_with_retries("POST", "/v1/contributions", content=text, headers=JSON)

    def _dataset(self, name: str | None) -> Dataset:
        """Find a data set by its name or, without one, the only data set."""
        offered = {dataset.name: dataset for dataset in self.datasets()}
        if not name and len(offered) == 1:
            (name,) = offered
        if name and name in offered:
            return offered[name]
        fault = f"No party offers {name!r}{near(name, offered)}" if name else "Name the data set"
        raise InputError(f"{fault}. Choose from: {', '.join(offered) or 'none yet'}.")

    def _named_by_hash(self, model: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Give the keys that name the files of a job's `model` by their content."""
        base = model.get("base")
        if isinstance(model.get("file"), str):
            return {"file": self._uploaded(model["file"], folder)}
        if not isinstance(base, str) or model.get("pin") or base in KNOWN_BASES:
            return {}
        from mpc_service.common.language.files import (  # Most jobs need none of its libraries.
            locate,
            named_folder,
            pin_of,
        )

        if (folder / base).is_dir() and (base.startswith(".") or not named_folder(base)):
            base = str((folder / base).resolve())
        try:
            return {"base": base, "pin": pin_of(base, locate(base)).model_dump()}
        except InputError as error:
            raise JobError(("model.base", str(error))) from None

    def _uploaded(self, file: str, folder: Path) -> str:
        """Upload an ONNX file unless it is named by its hash already, and return that name."""
        if file.startswith("sha256:"):
            return file
        path = folder / file
        try:
            with path.open("rb") as opened:
                content = opened.read(limits.GRAPH_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read the network {path}: {error.strerror}. Check model.file.") from None
        headers = {"Content-Type": "application/octet-stream"}
        self._connection.call_with_retries("POST", "/v1/graphs", content=content, headers=headers)
        return f"sha256:{hashlib.sha256(content).hexdigest()}"

    def _get(self, path: str) -> bytes:
        return self._connection.call_with_retries("GET", path)


def _model_path(model_id: str) -> str:
    return f"/v1/models/{quote(model_id, safe='')}"
