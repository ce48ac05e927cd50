"""Arithmetic on additive shares modulo 2^64, for 2 to 8 semi-honest parties and a dealer.

The dealer runs the same program as the parties, on masks alone, so control flow may depend only on the job and on
shapes.

Each protocol's docstring has a `Cost:` line, which the tests compare with the wire. `n` counts elements, `opened` is
the bytes that each party sends to each other party, and `dealt` the bytes that the dealer sends to the last party.
"""
