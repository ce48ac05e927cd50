"""Faults in what an owner answers when the program asks for its input."""

from planted import Fault

FAULTS = [
    Fault(
        "inputs: the strictest threshold takes more rounds among more owners",
        "parties/learning/disclosure/guard.py",
        "limits.PARTIES - len(entrants)",
        "0",
        "unit/test_site.py::test_the_rounds_of_a_regression_do_not_grow_with_the_owners",
    ),
    Fault(
        "inputs: a basis is rounded differently each time it is read",
        "parties/learning/local/factors.py",
        'own.stream(f"dither {part} {precision}")',
        'own.stream(f"dither {run}")',
        "unit/test_site.py::test_an_owner_without_torch_gives_the_same_words_in_any_order",
    ),
    Fault(
        "inputs: the private details of a fault go to the core",
        "parties/learning/local/faults.py",
        "str(fault).encode()",
        "(str(fault) + fault.private).encode()",
        "unit/test_site.py::test_the_core_raises_the_public_text_of_an_absent_owners_fault",
    ),
]
