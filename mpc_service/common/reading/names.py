"""What a column's name suggests about its values.

Each pattern is matched with the name in lower case and with a space between its words.
"""

import re

_PERSONAL = re.compile(
    r"\b((sur|first|last|full|fore|vor|nach|user)?name|nom|prénom|e ?mail|(tele)?phone|mobile|address|street|iban)\b"
)
_PERSON = "(patient|subject|person|participant|respondent|customer|client|member|account|employee|user|household)"
_KEY = "(id|key|nbr|nr|no|num|number|#)"
_REGISTERS = "mrn|ssn|uuid|guid|seqn|hhidpn|dupersid|nhs ?(no|number)"
_ALWAYS_ID = re.compile(rf"\b((e|p|pt|pat|hh|u?subj|study|case|record)?id|{_REGISTERS}|{_PERSON} ?{_KEY})$|^{_PERSON}$")
_ID_OF_A_KIND = re.compile(r"\b(type|kind|class|category|status|source|reason|disposition) id$")
_MAYBE_ID = re.compile(rf"\b{_KEY}$|#$")
_CODE = re.compile(
    r"race|ethnic|marital|religion|occupation|zip|postcode|icd|\b(sex|gender|id|code|cd|type|kind|category|status|"
    r"source|reason|group|arm|site|cent(er|re)|hospital|ward|region|state|county|country|diag(nosis)?|dx|drg)$"
)
_QUANTITY = re.compile(
    r"^(n|no|nr|num|number)\b|\b(count|total|age|years?|months?|weeks?|days?|hours?|time|score|dose|visits|children|"
    r"parity|priors?|size|amount|pixel)\b"
)


def names_personal_details(name: str) -> bool:
    """Return whether the name is like `surname` or `phone`."""
    return bool(_PERSONAL.search(_as_words(name)))


def names_an_id(name: str) -> bool:
    """Return whether the name is like `patient_nbr` or `SEQN`, and not like `ward_type_id`."""
    words = _as_words(name)
    return bool(_ALWAYS_ID.search(words) and not _ID_OF_A_KIND.search(words))


def may_name_an_id(name: str) -> bool:
    """Return whether the name ends like that of a key, as both `stay_no` and `ward_no` do."""
    return bool(_MAYBE_ID.search(_as_words(name)))


def names_a_code(name: str) -> bool:
    """Return whether the name is like `race` or `admission_type`, whose numbers usually stand for categories."""
    return bool(_CODE.search(_as_words(name)))


def names_a_quantity(name: str) -> bool:
    """Return whether the name is like `num_procedures` or `age`."""
    return bool(_QUANTITY.search(_as_words(name)))


def _as_words(name: str) -> str:
    """Split a name like `patientID_2` into words in lower case, with a space between them and without digits."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W\d_]+|#", spaced.lower()))
