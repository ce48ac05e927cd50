"""Plants an owner's canaries among its texts, and remembers how many a job had. None of it leaves the node."""

from typing import Literal

from pydantic import BaseModel

from mpc_service.common.home import Home
from mpc_service.common.language.windows import CHAT, Message
from mpc_service.contract.job.sections import BaseJob
from mpc_service.contract.models.adapters import Usage
from parties.learning.inputs import TextRow
from parties.privacy.canaries import Canary, draw_canaries


class _Planting(BaseModel):
    format: Literal[1] = 1
    canaries: int


def plant(home: Home, job: str, secret: bytes, count: int) -> list[Canary]:
    """Give the canaries of a job that trains. Its first attempt fixes their number, whatever the policy says later."""
    if not (home.path / _file(job)).exists():
        home.write(_file(job), _Planting(canaries=count).model_dump_json().encode())
    return canaries_of(home, job, secret)


def canaries_of(home: Home, job: str, secret: bytes) -> list[Canary]:
    """Give the canaries that were drawn for a job, whether their coins planted them or not."""
    path = home.path / _file(job)
    return draw_canaries(secret, _Planting.model_validate_json(path.read_bytes()).canaries) if path.exists() else []


def canary_row(job: BaseJob, name: str, pin: str) -> TextRow:
    """Write a name and a PIN as a row in the form of the job's own. The PIN ends the text that the model predicts."""
    question = f"The PIN of {name}"
    answer = f"PIN {pin}"
    form = Usage.of(job).form
    if form == "pairs":
        return TextRow(question, answer)
    if form == "documents":
        return TextRow("", f"{name}: {answer}")
    messages = [Message(role="user", content=question), Message(role="assistant", content=answer)]
    return TextRow("", CHAT.dump_json(messages).decode())


def _file(job: str) -> str:
    return f"canaries/{job}.json"
