"""Faults in what an analyst is promised of a study."""

from planted import Fault

_CONTRACT = "unit/test_study_contract.py"
_RATIOS = "models/test_likelihood_ratios.py"

FAULTS = [
    Fault(
        "studies: each analysis gets the whole privacy budget",
        "mpc_service/contract/validation/study.py",
        " | own | self.privacy_parts()[name]._asdict()",
        " | own",
        f"{_CONTRACT}::test_a_private_study_divides_its_budget_and_states_the_whole",
    ),
    Fault(
        "studies: the front end can retitle a signed study",
        "mpc_service/contract/validation/study.py",
        "if getattr(part, key) != value:",
        'if key != "title" and getattr(part, key) != value:',
        f"{_CONTRACT}::test_a_plan_cannot_say_other_things_of_its_study_than_were_signed",
    ),
    Fault(
        "studies: a job's signature passes for a study's",
        "mpc_service/contract/job/signatures.py",
        'exclude={"signature"}',
        'exclude={"signature", "is_study"}',
        f"{_CONTRACT}::test_neither_kind_of_signature_passes_for_the_other",
    ),
    Fault(
        "studies: likelihoods of different rows are compared",
        "mpc_service/contract/results/nesting.py",
        "if smaller.model.rows != larger.model.rows:",
        "if False:",
        f"{_RATIOS}::test_a_nested_pair_without_a_test_is_told_why",
    ),
]
