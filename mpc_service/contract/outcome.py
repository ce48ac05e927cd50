"""What a node tells the front end when an attempt ends."""

from pydantic import BaseModel, ConfigDict


class Usage(BaseModel):
    """One node's measurements. `bytes` is what it sent."""

    seconds: float = 0
    training_seconds: float = 0
    rounds: int = 0
    training_rounds: int = 0
    bytes: int = 0
    training_bytes: int = 0


class Failure(BaseModel):
    """Why a node gave up. If it lost a `peer`, the cause lies there or further on."""

    message: str
    is_input: bool = False
    peer: str | None = None


class Outcome(BaseModel):
    """How an attempt ended at one node."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    failure: Failure | None = None
    usage: Usage | None = None
    share: bytes = b""
