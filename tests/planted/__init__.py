"""The faults that `mutations.py` plants. Each module here lists some as `FAULTS`."""

from typing import NamedTuple


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    test: str
    symptom: str = "^E +(assert |AssertionError)|DID NOT RAISE"
