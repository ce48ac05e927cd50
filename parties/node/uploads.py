"""Fetching and opening a party's shares of the contributed rows that a job names."""

import logging

import grpc
import numpy as np

from mpc_service.contract import channels
from mpc_service.contract.contributions import Contributed, Upload
from mpc_service.contract.errors import ServiceError
from mpc_service.contract.home import Home
from mpc_service.contract.stubs.control_pb2 import Request
from mpc_service.contract.stubs.control_pb2_grpc import ControlStub
from parties.learning.inputs import OwnShares
from parties.transport.errors import PeerLostError

_log = logging.getLogger(__name__)


def fetch_shares(home: Home, job: str, wanted: Contributed) -> OwnShares:
    """A party that the terms do not name has zeros."""
    identity, terms, uploads = home.identity(), wanted.terms, _fetch(home, job, wanted.uploads)
    if (
        not uploads
        or Contributed.of(terms, [(upload.id, upload.rows) for upload in uploads]) != wanted
        or len(uploads) != wanted.uploads
    ):
        raise ServiceError("the front end sent other uploads than those that were approved; do not trust it")
    words, is_sound = [], []
    for upload in uploads:
        share = upload.share(terms, identity.member.name, identity.key)
        is_sound.append(share is not None or identity.member.name not in terms.parties)
        words.append(np.zeros((upload.rows, len(terms.columns)), np.int64) if share is None else share)
    if not all(is_sound):
        _log.warning(f"{is_sound.count(False)} uploads cannot be opened, and are dropped.", extra={"job": job})
    return OwnShares(np.concatenate(words), np.array([upload.rows for upload in uploads]), np.array(is_sound))


def _fetch(home: Home, job: str, count: int) -> list[Upload]:
    front_end = home.roster().only("frontend")
    with channels.dial(home.identity(), front_end) as channel:
        chunks = ControlStub(channel).Fetch(Request(id=job))
        try:
            return [Upload.model_validate_json(chunk.data) for _, chunk in zip(range(count), chunks, strict=False)]
        except grpc.RpcError as error:
            raise PeerLostError(front_end.name, "did not send the contributed rows") from error
