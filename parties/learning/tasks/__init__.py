"""What the nodes compute for each task of `contract.tasks`."""

from collections.abc import Callable

from mpc_service.contract.job.sections import TaskName
from parties.learning.table.pooled import Outputs
from parties.learning.tasks import evaluate, predict, release, serve, statistics, train
from parties.learning.tasks.steps import Work

RUNNERS: dict[TaskName, Callable[[Work], Outputs]] = {
    "train": train.run,
    "evaluate": evaluate.run,
    "predict": predict.run,
    "release": release.run,
    "statistics": statistics.run,
    "serve": serve.run,
}
