"""The registry of tasks."""

from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.tasks.base import Task
from mpc_service.contract.tasks.evaluate import Evaluate
from mpc_service.contract.tasks.on_texts import FineTune, ScoreTexts
from mpc_service.contract.tasks.predict import Predict
from mpc_service.contract.tasks.release import ReleaseModel
from mpc_service.contract.tasks.serve import Serve
from mpc_service.contract.tasks.statistics import Statistics
from mpc_service.contract.tasks.train import Train

TASKS: dict[str, Task] = {
    task.name: task for task in [Train(), Evaluate(), Predict(), ReleaseModel(), Statistics(), Serve()]
}
_TEXT_TASKS: dict[str, Task] = {task.name: task for task in [FineTune(), ScoreTexts()]}


def task_of(job: BaseJob) -> Task:
    """Give a job's task. Training and evaluating on texts have little in common with doing so on a table."""
    tasks = TASKS | _TEXT_TASKS if job.data.text_label else TASKS
    return tasks[job.task]
