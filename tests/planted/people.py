"""Faults in matching people across owners, and in scoring them at an endpoint."""

from planted import Fault

_VIEWS = "protocols/test_scoring_views.py"
_SAME_VIEW = f"{_VIEWS}::test_each_member_sees_the_same_for_two_people_and_for_one_who_is_not_there[logistic]"
_ABSENT = f"{_VIEWS}::test_the_answer_for_one_who_is_not_there_is_all_zeros"
_REFUSALS = f"{_VIEWS}::test_the_holders_refuse_what_is_malformed_replayed_or_not_approved"
_LIMITS = "unit/test_endpoints.py::test_the_rate_holds_over_any_minute_and_the_cap_over_all"
_ANSWERING = "parties/learning/serving/answering.py"
_COUNTING = "parties/node/endpoints.py"
_ENCRYPTION = "mpc_service/common/homomorphic.py"

FAULTS = [
    Fault(
        "people: a common name's tag is sent as it is",
        "parties/engine/tags.py",
        "is_unique[slots[run_lengths == 1]] = True",
        "is_unique[slots] = True",
        "models/test_approximate_linkage.py::test_the_matcher_sees_no_id_and_no_tag_twice_within_a_table[False]",
    ),
    Fault(
        "people: a small count by strength is shown",
        "parties/learning/disclosure/linkage.py",
        "_shown_if(is_kept, stronger)",
        "stronger",
        "models/test_approximate_linkage.py::test_no_count_by_strength_gives_a_small_one_away",
    ),
    Fault(
        "people: a party's few remaining rows are released",
        "parties/learning/disclosure/thresholds.py",
        "guard.is_small(after, before)",
        "guard.is_small(before)",
        "models/test_distinct.py::test_a_party_that_is_left_with_a_few_rows_is_not_given_away",
    ),
    Fault(
        "people: a caller sends its row unmasked",
        "mpc_service/client/scorer.py",
        "secrets.token_bytes(words.nbytes)",
        "bytes(words.nbytes)",
        _SAME_VIEW,
    ),
    Fault(
        "people: every query has the same masks",
        _ANSWERING,
        "        is_sound = True\n",
        "        is_sound = True\n"
        "        self._session.streams = [type(own)(bytes([at] * 16)) for at, own in enumerate(\n"
        "            self._session.streams, 0 if self._session.is_dealer else self._session.rank)]\n",
        _SAME_VIEW,
    ),
    Fault(
        "people: one who is not there gets a score",
        _ANSWERING,
        "kept_where(gates, list(outputs.values()))",
        "outputs.values()",
        _ABSENT,
    ),
    Fault(
        "people: a key out of range finds a negated row",
        "parties/engine/lookup.py",
        "at_most - multiply(at_most, less, ELEMENTWISE)",
        "at_most - less",
        _ABSENT,
    ),
    Fault("people: any selector is answered", _ANSWERING, "renewed if is_sound else None", "renewed", _REFUSALS),
    Fault(
        "scoring: a holder takes a part that the heading does not commit to",
        "mpc_service/contract/wire/queries.py",
        " or not is_committed:",
        ":",
        "protocols/test_scoring_views.py::test_the_front_end_cannot_pair_a_callers_share_with_one_of_its_own",
    ),
    Fault(
        "people: a caller's key is not checked",
        "mpc_service/contract/wire/queries.py",
        "if caller_key and not",
        "if False and not",
        _REFUSALS,
    ),
    Fault("people: the cap is one too high", _COUNTING, "heading.rows > left:", "heading.rows > left + 1:", _LIMITS),
    Fault("people: a table counts as one query", _COUNTING, "used + ? WHERE", "used + min(1, ?) WHERE", _LIMITS),
    Fault(
        "people: an encrypted answer is not re-randomised",
        _ENCRYPTION,
        "self._evaluator.add_inplace(result, product)",
        "result = product",
        "unit/test_homomorphic.py::test_the_second_polynomial_is_new_each_time",
    ),
    Fault(
        "people: an encrypted answer has all its slots",
        _ENCRYPTION,
        "parts += [second, first[places]]",
        "parts += [second, first]",
        "unit/test_homomorphic.py::test_the_other_slots_say_nothing_of_the_weights",
    ),
    Fault(
        "people: the last modulus is too near to erase the noise",
        _ENCRYPTION,
        "[60, 60, 60, 38]",
        "[60, 48, 38]",
        "unit/test_homomorphic.py::test_the_noise_is_that_of_rounding_whatever_the_weights",
    ),
    Fault(
        "people: an offset that was constant in training is ignored",
        "parties/learning/table/scaling.py",
        "if plan.job.data.offset:",
        "if False:",
        "models/test_scoring.py::test_an_offset_counts_though_it_was_constant_in_training",
    ),
    Fault(
        "people: a replaced model goes on answering",
        "parties/cli/models.py",
        "print_closed(party_home, models.remove(model_id, operator()))",
        "pass",
        "system/test_model_service.py::test_a_network_comes_from_a_party_or_from_the_analyst",
    ),
    Fault(
        "people: other ID columns pass for the same rules",
        "parties/node/selections.py",
        "sorted(map(fold, data.matched_columns)), ",
        "",
        "system/test_requests.py::test_other_id_columns_are_other_rules",
    ),
]
