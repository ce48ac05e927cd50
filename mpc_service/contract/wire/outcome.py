"""What a node tells the front end when an attempt or a dry run ends."""

from pydantic import BaseModel, ConfigDict

from mpc_service.contract.attestation.evidence import Attestation
from mpc_service.contract.members.entries import Entry


class Usage(BaseModel):
    """The time and traffic that one node measured in an attempt. `bytes` counts what it sent."""

    seconds: float = 0
    training_seconds: float = 0
    rounds: int = 0
    training_rounds: int = 0
    bytes: int = 0
    training_bytes: int = 0
    first_step: int = 0  # The step that the attempt resumed from.
    steps: int = 0  # The steps that were taken, if known and fewer than planned, after linking or an early stop.


class DryRun(BaseModel):
    """The cost that a job would have. `bytes` is for all links, and `seconds` and `memory_bytes` are one party's.

    For a job that stops early this is the cost of all the passes that it may take, and `least` is that of one.
    """

    rounds: int
    bytes: int
    dealer_bytes: int
    seconds: float
    memory_bytes: int
    owner_seconds: float | None = None  # What the busiest owner computes in the clear for a language model, besides.
    least: "DryRun | None" = None


class Failure(BaseModel):
    """The reason why a node gave up. If it lost its connection to a `peer`, the cause lies there or further on."""

    message: str
    is_input: bool = False  # Whether the job or the data must change.
    may_pass: bool = False  # Whether the failure is transient, so that another attempt could succeed.
    has_started: bool = True  # False if the node's checks refused the attempt before it connected to any peer.
    peer: str | None = None


class Outcome(BaseModel):
    """A node's report: a failure, or its share of the outputs with its receipt, or the cost from a dry run."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    failure: Failure | None = None
    usage: Usage | None = None
    share: bytes = b""
    is_withheld: bool = False  # Whether the model failed the gate.
    receipt: Entry | None = None
    attestation: Attestation | None = None  # From the leader.
    dry_run: DryRun | None = None
    notices: dict[str, bytes] = {}  # From the leader, sealed, for each owner that holds no shares.
