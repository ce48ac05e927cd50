"""Faults in the division of the noise among the members, and in the program of jobs that are only sums."""

from planted import Fault

_COALITIONS = "mpc_service/contract/privacy/coalitions.py"
_AGGREGATED = "parties/learning/aggregated"
_LEFT = "unit/test_colluders.py::test_every_allowed_coalition_is_left_with_the_accounted_noise"
_DRAWN = "models/test_noise_in_jobs.py::test_the_nodes_outside_any_allowed_coalition_drew_the_accounted_noise"

FAULTS = [
    Fault(
        "colluders: without a dealer, nobody makes up for their noise",
        _COALITIONS,
        "Fraction(1, len(contributors) - colluders)",
        "Fraction(1, len(contributors))",
        f"{_LEFT}[sums, no dealer]",
    ),
    Fault(
        "colluders: the dealer makes up for only one",
        _COALITIONS,
        "Fraction(colluders, len(contributors))",
        "Fraction(1, len(contributors))",
        f"{_LEFT}[shares, all hold]",
    ),
    Fault(
        "colluders: the dealer of a secure sum draws no noise",
        "parties/privacy/aggregated_mechanism.py",
        "noise_parts(plan)[sums.member]",
        "noise_parts(plan)[sums.member] * (sums.member in plan.parties)",
        f"{_DRAWN}[federated-dealer-None-1]",
    ),
    Fault(
        "colluders: the front end may fill in any number",
        "mpc_service/contract/validation/signed_jobs.py",
        "colluders_of(plan) == most_colluders(plan.topology)",
        "colluders_of(plan)",
        "unit/test_colluders.py::test_the_front_end_cannot_lower_the_colluders_of_a_signed_job",
    ),
    Fault(
        "colluders: a limited budget sets no floor",
        "mpc_service/contract/privacy/charges.py",
        "floor = most_colluders(topology)",
        "floor = 1",
        "unit/test_colluders.py::test_a_budget_sets_a_floor",
    ),
    Fault(
        "sums: statistics leave before they are spent",
        f"{_AGGREGATED}/program.py",
        "    progress.spend(1)\n    return split_words",
        "    return split_words",
        "unit/test_aggregated.py::test_each_sum_is_recorded_as_spent_before_it_leaves",
    ),
    Fault(
        "sums: a resumed job releases its holdout again",
        f"{_AGGREGATED}/holdout.py",
        "if may_be_released(plan, progress):",
        "if False:",
        "unit/test_aggregated.py::test_a_resumed_job_sends_no_sum_twice[5]",
    ),
    Fault(
        "sums: a model that has diverged is given out",
        f"{_AGGREGATED}/program.py",
        "if trained.has_diverged else",
        "if False else",
        "unit/test_aggregated.py::test_training_that_diverges_gives_nothing_but_its_flag",
    ),
]
