"""What an owner outside the core gives to a job, and the receipt that it signs for that."""

import logging

from mpc_service.contract.errors import DataError, ServiceError
from mpc_service.contract.members.entries import Entry
from parties.engine.giving import give
from parties.engine.session import Session
from parties.learning.inputs import Inputs
from parties.learning.local.site import Site
from parties.node.release import hand_in_receipts, recipient_ranks
from parties.node.requests import Request, Requests
from parties.transport.mesh import Mesh

_log = logging.getLogger(__name__)


class Gifts:
    """One node's part in the giving of one attempt. A member of the core only takes the receipts.

    An owner signs the `details` together with the hash of its input.

    Attributes:
        receipt: At an input-only owner, its latest receipt for the job.
        handed_in: At the leader, the receipts of all input-only owners by rank.
    """

    def __init__(
        self, requests: Requests, request: Request, session: Session, mesh: Mesh, details: dict[str, str]
    ) -> None:
        self._details = details
        self._requests = requests
        self._plan = request.parsed
        self._secret = request.secret
        self._session = session
        self._mesh = mesh
        self._is_giver = session.rank in session.topology.input_only_ranks
        self.receipt = Entry.model_validate_json(request.receipt) if self._is_giver and request.receipt else None
        self.handed_in: dict[int, bytes] = {}

    def announce(self) -> None:
        """Have an input-only owner log that its input is about to leave."""
        if self._is_giver:
            self._requests.record_giving(self._plan.id)

    def give(self, name: str, own: Inputs) -> None:
        """Answer all that the leader asks of this owner for a job on shares.

        The core could open noisy sums of the answers at any time, so the charge is final from here on. Without
        privacy, the core tells the analyst of any fault, once the disclosure limits have passed.
        """
        plan = self._plan
        if plan.job.privacy:
            self._requests.spend(plan.id, 1)
        site = Site(name, plan, own, self._secret, defers_errors=not plan.job.privacy)
        give(self._session, site.answer, site.ids, plan.job.data.matching.keys)
        for fault in filter(None, [own.fault, *site.deferred_errors]):
            if isinstance(fault, DataError):
                _log.error(f"{fault} {fault.private}", extra={"job": plan.id})
            else:
                _log.error("An input could not be worked out.", exc_info=fault, extra={"job": plan.id})

    def sign(self) -> None:
        """Have an input-only owner sign the hash of all that it has sent to the leader."""
        if self._is_giver:
            input_hash = self._mesh.input_hash(self._session.rank)
            self.receipt = self._requests.record_gift(self._plan.id, input_hash=input_hash, **self._details)

    def close(self, is_new: bool = True) -> None:
        """Hand the receipts to the leader, and let those owners go that are to receive nothing.

        If the input is not new, the receipts are those of the attempt that took it.
        """
        topology = self._plan.topology
        hashes = {rank: self._mesh.input_hash(rank) for rank in topology.input_only_ranks}
        self.handed_in = hand_in_receipts(self._session, self.receipt)
        for rank, line in self.handed_in.items():
            if is_new and Entry.model_validate_json(line).details.get("input_hash") != hashes[rank]:
                raise ServiceError(f"{topology.nodes[rank]} has signed for other input than it gave")
        staying = recipient_ranks(self._plan) if self._session.is_party else []
        self._mesh.dismiss(rank for rank in hashes if rank not in staying)
