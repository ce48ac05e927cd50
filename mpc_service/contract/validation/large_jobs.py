"""Which jobs may pass `limits.ROWS` or `limits.CELLS`, and why no value of theirs overflows.

The engine holds magnitudes below 2^22 at its finest precision, and any word below 2^62. A large job has at most 2^25
slots and 2^30 cells, so whatever grows with the rows must be kept from that precision. With S for the padded size:

- A count of rows or cells is a whole word, and its sums and products with flags are exact. It is compared only in
  units of 2^8 (`disclosure.guard`), or of 2^15 as a percentage (`disclosure.counts`). It is divided by S before it
  gets fractional bits.
- Owners divide their sums by S in the clear. The means, the Gram matrix, the gradient, the Hessian and the
  log-likelihood are all over S, so their magnitudes do not grow with the rows.
- The squares in a column of an owner's basis add up to less than S. With 12 bits for the basis and 12 for each limb of
  a weight, a doubled Gram matrix is below 2^(1 + 25 + 2 * 12 + 12) = 2^62. With 24 bits for a residual, the gradient is
  below 2^(25 + 12 + 24). `tensor.products` derives the limbs from S, and a sum over some of the rows is smaller still.
- A standardised value is at most the root of S, below 2^13, and `table.pooling` multiplies it out under that bound. A
  leverage times S can pass 2^22, so it is divided by S before it is compared.
- A fit fails unless each linear predictor is below 2^21 (`glm.diagnosis`). The rows' terms of the log-likelihood are
  summed exactly only in groups that have room for that, and each group is then divided by S.
- The log-likelihood itself can pass 2^22, so it is opened in units of `scaling.likelihood_unit`.

Sums over S lose digits if few of the slots hold a row, so a large job also fails below `scaling.fewest_rows`.

Every other job sorts rows, sums over them in other ways or holds them all in memory, and keeps the lower limits.
"""

from mpc_service.contract.plan.plan import Plan
from mpc_service.contract.tasks.additions import additions_of

_SUITED = "a linear regression, or a logistic one of two classes, that is split by rows"


def obstacle_to_size(plan: Plan) -> str | None:
    """Say what keeps a job from being a large one, in words that follow "or", or give None if nothing does."""
    job = plan.job
    data = job.data
    if not job.trains or plan.by_columns or not plan.model.kind.takes_large_tables(plan.design):
        return f"train {_SUITED}, which may have more"
    settings = plan.model.settings
    given = {
        "privacy": job.privacy,
        "gate": job.gate,
        "data.distinct": data.distinct,
        "data.group": data.group,
        "data.offset": data.offset,
        "data.weights": data.weights,
        "model.id": settings.id,
        "model.class_weight": settings.class_weight,
        "model.errors": settings.errors,
        "model.firth": settings.firth,
    }
    keys = [key for key, value in given.items() if value] + [addition.key for addition in additions_of(job)]
    fixes = [f"remove {', '.join(dict.fromkeys(keys))}"] if keys else []
    if data.holdout:
        fixes.append("set data.holdout to 0")
    if plan.contributed:
        fixes.append("set data.contributions to false")
    if not fixes and not plan.model.by_newton:
        fixes.append("fit by Newton's method")
    return f"{' and '.join(fixes)}, so that it may have more" if fixes else None
