"""Secure multi-party computation by additive secret sharing modulo 2^64.

There are 2 to 8 semi-honest parties, which hold the shares, and a dealer that supplies their correlated randomness. The
dealer runs the same program as the parties, on masks alone, so control flow may depend only on the job, on shapes, and
on a bit that `Session.publish_bit` discloses. An owner of input may be a party, the dealer or neither: see `inputs`.

The docstring of each protocol has a line that starts with "Cost". tests/protocols/test_costs.py finds these lines,
compares each with the frames that arrive, and fails if a public function that can communicate has none. Traffic is
counted in bytes of payload, and a term that is left out is zero:

- `rounds`: how often the parties wait for each other. The dealer runs ahead of them, so dealing takes no round.
- `opened`: what each party sends to each other party.
- `dealt`: the correlated randomness that the dealer sends to the last party. The others derive theirs from a key.
- `from_owner`: what the party that owns an input or a permutation sends to each other party, besides `opened`.
- `to_dealer`: what each party sends to the dealer.
- `from_dealer`: the keys and other unshared values that the dealer sends, summed over the parties.
- `total`: all that is sent on all links. It stands alone, for a protocol in which the parties' parts differ.

`n` is the number of elements, `parties` the number of parties, and `pairs` is parties * (parties - 1). `two` is 1 for
two parties, and else 0. Unless the docstring says otherwise, n is a multiple of 8, since bits travel packed in bytes,
and an operand has no opening yet. A fixed-point operand has 20 fractional bits and no truncation pending.

Every owner is a party, unless the line says "with a dealing owner": two parties and the dealer are then the owners.
"With an input-only owner" adds one of those.
"""
