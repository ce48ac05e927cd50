"""A consortium on this machine that publishes the schemas of a real one, over made-up tables."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpc_service.client.local_members import ONE_TRY, OUTSIDE_DEALER, LocalMembers
from mpc_service.client.mock_tables import write_tables
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.declarations import CONTRIBUTORS
from mpc_service.contract.job.schema import Budget, Schema
from mpc_service.contract.members.roster import NOBODY
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.wire.views import Checked, Dataset


class MockMembers(LocalMembers):
    """The members that some jobs need. Each party has its real schemas, budgets and gate, and approves every job.

    Planning reads nothing else, so the jobs get the plans that they would really get. The front end marks each plan,
    and so each result, as made up.
    """

    def __init__(
        self, datasets: Sequence[Dataset], jobs: Sequence[Job], folder: Path, core: Sequence[str] = ()
    ) -> None:
        """Write the tables in `folder`.

        `jobs` are as the real front end has filled them in, and so name parties. `core` are the parties that compute
        for them, of which some may have no table.
        """
        for job in jobs:
            _check_can_be_mocked(job, datasets)
        parties = {party for job in jobs for party in job.data.parties or []}
        self._datasets = [
            Dataset(name=own.name, parties={name: schema for name, schema in own.parties.items() if name in parties})
            for own in datasets
            if any(job.data.dataset == own.name for job in jobs)
        ]
        self._tables = write_tables(self._datasets, folder, keys=[key for job in jobs for key in job.data.keys])
        files = {party: file for tables in self._tables.values() for party, file in tables.items()}
        super().__init__(files, self._datasets[0].name, options=(*ONE_TRY, "--made-up"), stands_in=True)
        self._nodes |= dict.fromkeys(core, "party")

    def _set_up_parties(self) -> None:
        """Offer each table under the real schema, which the owner's command checks it against."""
        self.review = []
        for dataset in self._datasets:
            schemas = dataset.parties
            self._run_commands({party: self._offer(dataset.name, party, own) for party, own in schemas.items()})
            self._run_commands(
                {party: _terms(dataset.name, own.budget) for party, own in schemas.items() if own.budget}
            )

    def _offer(self, dataset: str, party: str, schema: Schema) -> list[str]:
        """Write what the party needs to offer a table, and return the command that does so."""
        table = self._tables[dataset][party]
        schema_file = table.with_suffix(".schema.json")
        schema_file.write_text(
            schema.model_dump_json(exclude={"budget", "gate"}, exclude_defaults=True), encoding="utf-8"
        )
        policy = {"auto_approve": "all", "site_estimates": True} | ({"gate": schema.gate} if schema.gate else {})
        (self.home / party / "policy.yaml").write_text(json.dumps(policy))
        command = ["parties", "data", "add", str(table), f"--name={dataset}", f"--schema={schema_file}", "--yes"]
        if table.suffix == ".csv":
            command += ["--separator=,", "--encoding=utf-8", "--decimal=point", "--header-line=1"]
        for name, column in schema.columns.items():
            if column.type == "category" and column.values:
                command.append(f"--type={name}={'code' if column.verbatim else 'category'}")
        return command


def with_roles(job: dict[str, Any], checked: Checked, outside: Sequence[str]) -> dict[str, Any]:
    """Write into a job the roles that the real front end gave it, unless they are those of a mock anyway.

    `outside` names any outside dealer of the real consortium.
    """
    written = {key: value for key, value in job.items() if key != "compute"}
    roles = checked.roles
    if not roles or (roles.dealer in outside and roles.holders == checked.job.data.parties):
        return written
    dealer = OUTSIDE_DEALER if roles.dealer in outside else roles.dealer or NOBODY
    return written | {"compute": {"dealer": dealer, "holders": roles.holders}}


def _terms(dataset: str, budget: Budget) -> list[str]:
    """Give the command that sets a budget."""
    terms = budget.model_dump(exclude={"exceptions"}, exclude_none=True) | {"epsilon": budget.epsilon or "inf"}
    exceptions = "--exceptions" if budget.exceptions else "--no-exceptions"
    return ["parties", "budget", "set", dataset, exceptions, *(f"--{key}={value}" for key, value in terms.items())]


def _check_can_be_mocked(job: Job, datasets: Sequence[Dataset]) -> None:
    """Refuse a job that needs more than the parties' schemas tell."""
    if job.model and job.model.id and not (job.model.file or job.model.examples):
        raise JobError(("model.id", "a stored model cannot be made up; leave out --mock, and use `mpc-service check`"))
    has_contributors = any(own.name == job.data.dataset and CONTRIBUTORS in own.parties for own in datasets)
    if has_contributors and job.data.contributions and job.data.split == "rows" and not job.predicts:
        raise JobError(("data.contributions", "contributed rows cannot be made up; set this to false for --mock"))
