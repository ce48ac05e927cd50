"""The keys of a session. Nodes that have a link send each other a key over it, which TLS protects.

Two input-only owners have no link. Where they need a key, they agree on it by X25519, with public keys that are new for
the session and that the leader passes round. This is the key agreement of Bonawitz and others, "Practical Secure
Aggregation for Privacy-Preserving Machine Learning" (CCS 2017), for a server that follows the protocol.
"""

import os
from collections.abc import Callable

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from mpc_service.contract.plan.topology import Topology
from parties.engine.links import Links
from parties.engine.randomness import KEY_BYTES

_PUBLIC_KEY_BYTES = 32


def derived_key(secret: bytes, purpose: str) -> bytes:
    """Derive from a secret the key for one purpose, by HKDF."""
    return HKDF(hashes.SHA256(), KEY_BYTES, salt=None, info=f"mpc-service {purpose}".encode()).derive(secret)


def agree_on_keys(mesh: Links, all_pairs: bool) -> dict[int, bytes]:
    """Give this node's key with each node that it has a link to and, with `all_pairs`, with every other node.

    A node sends a key to each that it `_sends_key_to`. Two holders both do, and use the key of the lower rank.

    Cost: rounds=0, total=16*(pairs+parties)
    """
    topology = mesh.topology
    others = [rank for rank in range(len(topology.nodes)) if rank != mesh.rank]
    keys = {rank: os.urandom(KEY_BYTES) for rank in others if _sends_key_to(topology, mesh.rank, rank)}
    for rank, key in keys.items():
        mesh.send(rank, "key", memoryview(key))
    mesh.flush()
    for rank in others:
        if _sends_key_to(topology, rank, mesh.rank):
            their_key = bytes(mesh.receive(rank, "key", KEY_BYTES))
            if rank < mesh.rank or rank not in keys:
                keys[rank] = their_key
    return keys | _keys_among_input_only(mesh) if all_pairs else keys


def mask_seeds(mesh: Links, key_with: Callable[[int], bytes]) -> dict[int, list[bytes]]:
    """Give, for each input-only owner, the seeds of its masks' shares that this node has.

    An owner has one seed with each holder, and gives the dealer all of them. A job of sums needs none.

    Cost with an input-only owner: rounds=0, total=2*16
    """
    topology = mesh.topology
    holders = range(len(topology.holders))
    input_only = topology.input_only_ranks
    if topology.only_sums:
        return {}
    if mesh.rank in holders:
        return {rank: [key_with(rank)] for rank in input_only}
    if mesh.rank not in input_only:
        return {rank: [bytes(mesh.receive(rank, "seed", KEY_BYTES)) for _ in holders] for rank in input_only}
    seeds = [key_with(rank) for rank in holders]
    for seed in seeds:
        mesh.send(len(holders), "seed", memoryview(seed))
    mesh.flush()
    return {mesh.rank: seeds}


def key_bytes(topology: Topology, all_pairs: bool) -> tuple[int, int]:
    """Count the bytes of keys and seeds that the dealer sends, and those that all other nodes send."""
    holders = len(topology.holders)
    input_only = len(topology.input_only)
    keys = holders * (holders - 1) + input_only * len(topology.core)
    seeds = 0 if topology.only_sums else input_only * holders
    public_keys = input_only * (1 + input_only) if all_pairs else 0
    from_dealer = holders if topology.dealer else 0
    return from_dealer * KEY_BYTES, (keys + seeds) * KEY_BYTES + public_keys * _PUBLIC_KEY_BYTES


def _sends_key_to(topology: Topology, sender: int, recipient: int) -> bool:
    """The core's members send one to each holder, and an input-only owner sends one to each of the core."""
    recipients = topology.core if sender in topology.input_only_ranks else topology.holders
    return recipient < len(recipients)


def _keys_among_input_only(mesh: Links) -> dict[int, bytes]:
    input_only = mesh.topology.input_only_ranks
    if mesh.rank == 0:
        public_keys = b"".join(mesh.receive(rank, "public key", _PUBLIC_KEY_BYTES) for rank in input_only)
        for rank in input_only:
            mesh.send(rank, "public keys", memoryview(public_keys))
        mesh.flush()
    if mesh.rank not in input_only:
        return {}

    private_key = X25519PrivateKey.from_private_bytes(os.urandom(_PUBLIC_KEY_BYTES))
    mesh.send(0, "public key", memoryview(private_key.public_key().public_bytes_raw()))
    mesh.flush()
    public_keys = bytes(mesh.receive(0, "public keys", _PUBLIC_KEY_BYTES * len(input_only)))
    keys = {}
    for place, rank in enumerate(input_only):
        if rank != mesh.rank:
            theirs = public_keys[place * _PUBLIC_KEY_BYTES : (place + 1) * _PUBLIC_KEY_BYTES]
            keys[rank] = derived_key(private_key.exchange(X25519PublicKey.from_public_bytes(theirs)), "pairwise key")
    return keys
