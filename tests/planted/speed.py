"""Faults in the trees' protocols, and in arrays whose scale is left to the model."""

from planted import Fault

_TREES = "models/test_trees.py"
_PROTOCOLS = "protocols/test_tree_protocols.py"

FAULTS = [
    Fault(
        "speed: a side needs only one row",
        "parties/learning/trees/splitting.py",
        "np.array([self._minimum_rows]), width",
        "np.array([1]), width",
        f"{_TREES}::test_no_leaf_has_too_few_rows_however_much_a_split_would_gain",
        "Training diverged",
    ),
    Fault(
        "speed: a gain that has wrapped below zero goes unnoticed",
        "parties/learning/trees/gains.py",
        "is_negative.value() + is_too_large.value()",
        "is_too_large.value()",
        f"{_TREES}::test_a_gain_that_has_wrapped_counts_as_an_overflow[19]",
    ),
    Fault(
        "speed: gains that overflow go unnoticed",
        "parties/learning/trees/splitting.py",
        " + from_words(splits.overflows, 0).sum()",
        "",
        f"{_TREES}::test_a_fit_whose_gains_overflow_is_an_error",
    ),
    Fault(
        "speed: a block's sums have no room",
        "parties/learning/trees/terms.py",
        "_LIMB_BITS = 15",
        "_LIMB_BITS = 28",
        f"{_TREES}::test_sums_in_32_bits_hold_in_a_table_of_several_blocks[rare events, balanced]",
    ),
    Fault(
        "speed: several items win a group",
        "parties/engine/tournament.py",
        "results[..., second, first] = second_wins\n",
        "results[..., second, first] = session.is_leader\n",
        f"{_PROTOCOLS}::test_the_first_largest_ratio_wins[11-2]",
    ),
    Fault(
        "speed: protocols that run together draw from one stream",
        "parties/engine/concurrency.py",
        "[Stream(stream.key()) for stream in session.streams]",
        "session.streams",
        f"{_PROTOCOLS}::test_protocols_that_run_together_give_what_they_would_alone[2]",
    ),
    Fault(
        "speed: the first layer's step lacks an array's scale",
        "parties/learning/nn/network.py",
        "table.array.gain.square().masked()",
        "table.array.gain",
        "models/test_networks.py::test_an_array_whose_scale_is_left_to_the_model_trains_and_predicts_as_in_torch",
    ),
]
