"""`task: serve`: open an endpoint at which callers have single rows, or linked people, scored in secret."""

from mpc_service.contract import limits
from mpc_service.contract.errors import Faults, JobError
from mpc_service.contract.job.data_section import Data
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.job.serving import DEFAULT_DAYS
from mpc_service.contract.kinds.base import ModelKind
from mpc_service.contract.models.cards import FIXED_KEYS, Opened, Output
from mpc_service.contract.plan.disclosure import FAULTS
from mpc_service.contract.plan.endpoint import Endpoint
from mpc_service.contract.plan.outputs import fault_outputs
from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.results.result import OpenedEndpoint, Result
from mpc_service.contract.tasks.with_model import ModelTask, add_model, check_inherited_keys


class Serve(ModelTask):
    """Open a scoring endpoint for a stored model. The job itself scores nobody."""

    name = "serve"
    unused_keys = ("statistics", "data.holdout", "data.group", "data.weights", "training", "privacy", "by_party")

    def needs_stored_model(self, kind: ModelKind | None) -> bool:
        """Return True, since only a model that parties hold, or that a job has trained, can be served."""
        return True

    def faults(self, job: BaseJob) -> Faults:
        """Refuse a recipient, and any rows unless there are lookups."""
        yield from super().faults(job)
        if job.to_parties:
            yield "release", "scores go to the callers alone; list those under serve.callers, and remove this"
        if not job.reads_rows and job.data != Data(dataset=job.data.dataset, holdout=0):
            yield "data", "without serve.lookup the job reads no rows; remove this, or set that to true"

    def check_plan(self, plan: Plan) -> None:
        """Check the columns of any lookups, and the sizes."""
        endpoint = Endpoint(plan)
        if endpoint.terms.lookup is None or plan.contributed:
            raise JobError(("serve", "the plan does not say whose rows can be looked up"))
        if len(endpoint.reason_terms) > limits.REASON_TERMS:
            raise JobError(("serve.reasons", f"this takes a model of at most {limits.REASON_TERMS} terms; remove it"))
        if not endpoint.terms.lookup:
            return
        if not plan.by_columns:
            raise JobError(("serve.lookup", "only linked people can be looked up; give data.split: columns and id"))
        check_inherited_keys(plan, [key for key in FIXED_KEYS if key != "label"])
        if plan.job.data.label:
            raise JobError(("data.label", "this comes from the stored model; remove it"))
        cells = endpoint.index.entries * (2 + plan.design.inputs)
        if cells > limits.LOOKUP_CELLS:
            message = f"its index would have {cells:,} cells and the limit is {limits.LOOKUP_CELLS:,}; use fewer rows"
            raise JobError(("serve.lookup", message))

    def purpose(self, plan: Plan) -> str:
        """Name the kind of model."""
        return f"open an endpoint that scores with a {plan.model.kind.title}"

    def outputs(self, plan: Plan) -> dict[str, Output]:
        """Lay out what the analyst gets, which has no counts, as that of a prediction has none."""
        return fault_outputs({"far": (len(plan.design.groups),)})

    def disclose(self, plan: Plan) -> list[str]:
        """State the terms, what a caller learns from each query, and how few queries copy the model."""
        endpoint = Endpoint(plan)
        terms = endpoint.terms
        lines = [f"WITHOUT FURTHER APPROVAL: {_limits(endpoint)}"]
        for name, key in endpoint.callers.items():
            proof = f"whose queries must be signed with the key {key}" if key else "on the front end's word alone"
            lines.append(f"To the caller {name}, {proof}.")
        if terms.predict:
            lines.append(f"The score of any row that a caller gives. {_copying(endpoint)}")
        if terms.predict and endpoint.method == "shares" and endpoint.checked_groups:
            lines.append("Whether each number in such a row is over 2,048 standard deviations from its secret mean.")
        if endpoint.method == "homomorphic":
            lines.append("The largest score that the declared ranges allow, to within a factor of two.")
        if terms.lookup:
            lines.append(
                "FOR ANY ID THAT A CALLER NAMES: WHETHER THAT PERSON IS LINKED AND PASSES THE RULES, AND THE SCORE, "
                "which tells of that person's columns. The holders keep the linked rows as shares until it closes."
            )
        if terms.reasons:
            lines.append(f"With each score, the {terms.reasons} terms that moved it most, and in which direction.")
        lines.append(
            f"To {' and '.join(endpoint.nodes)} and the front end: who asks, when, and for how many rows, but no row, "
            "ID or score."
        )
        lines.append(
            f"`mpc-party endpoints close` ends all that at once at {' or '.join(endpoint.nodes)}. At any other node it "
            "takes effect only if the front end passes it on, and so does the removal of data or of the model."
        )
        return [*lines, FAULTS]

    def assemble(self, result: Result, plan: Plan, opened: Opened) -> None:
        """State the endpoint's terms, defaults included."""
        add_model(result, plan, opened)
        endpoint = Endpoint(plan)
        result.endpoint = OpenedEndpoint(
            id=plan.id,
            method=endpoint.method,
            nodes=endpoint.nodes,
            callers=list(endpoint.callers),
            **endpoint.terms.model_dump(exclude={"callers", "method"}),
        )
        result.warnings.append(
            f"client.scorer({plan.id!r}) calls the endpoint. It answers {', '.join(endpoint.callers)}: "
            f"{_limits(endpoint)} The job's key `serve` sets those terms."
        )
        if endpoint.terms.lookup:
            result.warnings.append(
                f"A lookup takes {', '.join(plan.job.data.keys)} as {plan.parties[0]} has them, and scores the rows "
                "as they were when this job ran."
            )


def _limits(endpoint: Endpoint) -> str:
    terms = endpoint.terms
    end = f"until the end of {terms.until} in UTC" if terms.until else f"for {DEFAULT_DAYS} days"
    return f"up to {terms.queries:,} scores, at most {terms.per_minute:,} a minute, {end}."


def _copying(endpoint: Endpoint) -> str:
    """Say how many queries give the model away."""
    if not endpoint.plan.model.kind.is_affine(endpoint.card):
        return "Enough of those can copy the model."
    enough = endpoint.card.design.inputs + 1
    return f"{enough:,} OF THOSE COPY THE MODEL EXACTLY. Crafted ones copy it roughly with several times fewer."
