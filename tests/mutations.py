"""Plants faults in a copy of the tree, one at a time, and shows that a named test fails for each.

`make mutations` runs them all. Words on the command line pick the faults whose names contain one of them.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Fault(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str
    test: str
    symptom: str = "^E +(assert |AssertionError)|DID NOT RAISE"


_VARIANCE = "models/test_noise_in_jobs.py::test_each_release_has_the_variance_that_was_charged_for"
_ONE_MORE_ROW = "models/test_neighbours.py::test_one_more_row_moves_no_sum_past_its_sensitivity"
_UNIFORM = "protocols/test_traffic.py::test_views_are_uniform_and_alike_whatever_the_data"
_SIGNED = "system/test_leaks.py::test_the_front_end_can_add_nothing_to_a_signed_job"
_WEIGHTS = "models/test_regression_options.py::test_weights_that_single_a_few_rows_out_are_withheld"
_SEPARATED = "models/test_regression.py::test_every_separated_level_is_named_and_points_the_right_way"
_LEVELS = "models/test_separated_levels.py::test_levels_without_events_are_named_and_levels_with_one_are_fitted"
_FALSE_REFUSAL = "^E .*ServiceError: Newton's method did not converge"
_DISCLOSURE = "parties/learning/disclosure"

FAULTS = [
    Fault(
        "codes: a node merges 0389 and 389",
        "parties/data/checking.py",
        "column.verbatim() if self._data.is_verbatim(name) else column",
        "column",
        "models/test_codes.py::test_levels_and_rules_tell_codes_apart",
    ),
    Fault(
        "codes: a contributed answer matches several spellings",
        "mpc_service/contract/validation/plans.py",
        "if plan.contributed and data.verbatim:",
        "if False:",
        "models/test_codes.py::test_a_contributed_answer_cannot_match_several_spellings",
    ),
    Fault(
        "review: whoever starts a local consortium is shown the owners' values",
        "parties/data/report.py",
        "review(doubts, shows_values=False)",
        "review(doubts)",
        "unit/test_review.py::test_run_and_the_local_client_take_the_options_and_show_the_review_without_values",
    ),
    Fault(
        "noise: scaled by a number's precision in place of its scale",
        "parties/privacy/mechanism.py",
        "number.scale - number.exponent)\n        own",
        "number.precision - number.exponent)\n        own",
        f"{_VARIANCE}[shared linear]",
    ),
    Fault(
        "noise: a noisy sum is rounded without renewing its shares",
        "parties/engine/ring32.py",
        "share + session.zero(share.shape)",
        "share + 0",
        "models/test_noise_in_jobs.py::test_how_a_noisy_step_is_rounded_does_not_follow_from_what_the_dealer_knows",
    ),
    Fault(
        "noise: the dealer adds none",
        "parties/privacy/mechanism.py",
        "lambda: draw(1 - own)",
        "lambda: 0 * draw(1 - own)",
        f"{_VARIANCE}[statistics]",
    ),
    Fault(
        "noise: the metrics get too little",
        "parties/learning/dp/metrics.py",
        'Mechanism(releases["metrics"]).noised(sums.reshape(-1))',
        'Mechanism(releases["metrics"]._replace(multiplier=0.1)).noised(sums.reshape(-1))',
        "models/test_noise_in_jobs.py::test_so_have_the_few_sums_of_a_private_evaluation_over_many_jobs[number]",
    ),
    Fault(
        "noise: changing a linked row is accounted as adding one",
        "mpc_service/contract/privacy/mechanisms.py",
        "    return not plan.layout.shared_rows\n",
        "    return True\n",
        "models/test_neighbours.py::test_nor_do_the_values_of_one_linked_row[statistics-rule]",
    ),
    Fault(
        "clipping: a federated gradient is not clipped",
        "parties/privacy/clipping.py",
        "clip / np.maximum(norms, clip)",
        "np.ones_like(norms)",
        f"{_ONE_MORE_ROW}[federated logistic]",
    ),
    Fault(
        "clipping: each row of a person is clipped alone",
        "parties/privacy/clipping.py",
        "np.bincount(units, np.sqrt(squares))[units]",
        "np.sqrt(squares)",
        "models/test_neighbours.py::test_nor_does_the_largest_person[federated logistic]",
    ),
    Fault(
        "clipping: the bound on shares is twice the clip",
        "parties/privacy/clipping.py",
        "weight, clip - slack)",
        "weight, 2 * clip)",
        f"{_ONE_MORE_ROW}[shared logistic]",
    ),
    Fault(
        "clipping: a person's rows all weigh 1 in statistics",
        "parties/data/encoding.py",
        "if privacy and table.groups is not None:",
        "if False:",
        "models/test_neighbours.py::test_nor_does_the_largest_person[statistics]",
    ),
    Fault(
        "clipping: a contributed number counts for every level that rounds to it",
        "parties/learning/table/contributed_rows.py",
        "*kind_of.items()]",
        "*((word, place) for place, values in enumerate(kinds) for word in self._words(values))]",
        "system/test_leaks.py::test_a_contributed_row_counts_once[levels]",
    ),
    Fault(
        "sampling: a private holdout is an exact share in place of a coin for each unit",
        "parties/data/checking.py",
        "selection.bernoulli_holdout if plan.job.privacy else selection.fixed_size_holdout",
        "selection.fixed_size_holdout",
        "models/test_neighbours.py::test_under_a_random_holdout_one_more_row_moves_one_part_alone",
    ),
    Fault(
        "sampling: units are taken at twice the rate",
        "parties/privacy/mechanism.py",
        "self.release.rate * 2**53",
        "self.release.rate * 2**54",
        "unit/test_noise.py::test_the_sampler_draws_what_its_event_says",
    ),
    Fault(
        "sampling: only the selected rows are worked on",
        "parties/learning/dp/network_gradients.py",
        "        counts = np.minimum(self._sizes[units]",
        "        units = units[self._is_used[self._order[self._starts[units]]]]\n"
        "        counts = np.minimum(self._sizes[units]",
        "system/test_leaks.py::test_a_federated_job_works_alike_whoever_its_rules_select",
    ),
    Fault(
        "sampling: a row that the rules leave out adds its gradient",
        "parties/learning/dp/network_gradients.py",
        "output_gradient * self._is_used[slots, None]",
        "output_gradient",
        "models/test_noise_in_jobs.py::test_rows_that_the_rules_leave_out_add_nothing_to_a_federated_step",
    ),
    Fault(
        "masks: an owner's order of groups is sent in the clear",
        "parties/engine/permutation.py",
        "        self._factor = Factor.draw(session, rank, len(wanted))\n",
        "        self._factor = Factor(session, rank, np.arange(len(wanted)))\n",
        "protocols/test_traffic.py::test_the_order_that_an_owner_announces_says_nothing_of_its_groups",
    ),
    Fault(
        "masks: an owner's rows are also sent without one",
        "parties/engine/arithmetic.py",
        "    own_mask = session.mask(own.shape)\n",
        '    own_mask = session.mask(own.shape)\n    session.announce("rows", own, shapes, range(session.parties))\n',
        f"{_UNIFORM}[grouped-2]",
    ),
    Fault(
        "masks: released shares are not renewed",
        "parties/node/release.py",
        "share + session.zero(share.shape)",
        "share",
        "protocols/test_traffic.py::test_released_shares_do_not_follow_from_what_the_dealer_knows[None-False]",
    ),
    Fault(
        "masks: outputs are opened after a fault",
        "parties/learning/program.py",
        "    return _withheld_on_fault(outputs | RUNNERS[plan.job.task](work))\n",
        "    return outputs | RUNNERS[plan.job.task](work)\n",
        "protocols/test_traffic.py::test_after_a_fault_only_that_fault_is_opened",
    ),
    Fault(
        "charging: a node takes the front end's word for the noise",
        "parties/node/ledger.py",
        "<= privacy.epsilon * _SLACK:",
        "<= math.inf:",
        "system/test_budget.py::test_a_node_works_out_the_cost_for_itself",
    ),
    Fault(
        "charging: earlier charges are forgotten",
        "parties/node/ledger.py",
        "return self.spent + epsilon <=",
        "return epsilon <=",
        "system/test_budget.py::test_twenty_approvals_at_once_never_overspend_it_either",
    ),
    Fault(
        "charging: one charge covers any number of releases",
        "parties/privacy/mechanism.py",
        "        self._left -= covers\n",
        "",
        "unit/test_noise.py::test_one_charge_does_not_cover_two_releases",
    ),
    Fault(
        "signatures: keys that only the plan has are passed over",
        "mpc_service/contract/validation/signed_jobs.py",
        "if inner not in open_keys:",
        "if False:",
        _SIGNED,
    ),
    Fault(
        "signatures: the front end may narrow a range",
        "parties/node/admission.py",
        "if narrowed := narrowing(asked, plan.job, columns, schema):",
        "if narrowed := None:",
        _SIGNED,
    ),
    Fault(
        "signatures: a result's seal is not checked",
        "mpc_service/contract/receipts.py",
        'if not is_signed(_key_of(receipts.roster, receipts.sealed_by), "result", document, receipts.seal):',
        "if False:",
        "system/test_upgrade.py::test_a_result_outlives_a_rewording_and_its_text_cannot_be_changed",
    ),
    Fault(
        "approval: a request that was rejected can still release",
        "parties/node/requests.py",
        '    if request.verdict != "approved":',
        "    if False:",
        "system/test_approval.py::test_an_old_signature_and_an_expired_approval_run_nothing",
    ),
    Fault(
        "approval: a model forgets its ancestors",
        "parties/node/lineage.py",
        "card = training.stored if training else None",
        "card = None",
        "system/test_leaks.py::test_a_descendant_of_a_secret_model_is_as_guarded_as_its_release",
    ),
    Fault(
        "approval: a near repeat of a release is approved by the policy",
        "parties/node/history.py",
        "return self.is_near(least_count) or (",
        "return (",
        "system/test_requests.py::test_a_request_within_a_few_rows_of_a_release_waits_for_its_owner",
    ),
    Fault(
        "approval: the gate takes a model at its own scale",
        "parties/learning/evaluation/gate.py",
        "_rescaled_fit(plan, Scored(weight, scores, label), is_member)\n",
        "_fit(plan, scores.at(20), label)\n",
        "system/test_leaks.py::test_shrinking_an_overfitted_tree_does_not_pass_the_gate[0.001]",
    ),
    Fault(
        "limits: the laxest owner's count applies",
        f"{_DISCLOSURE}/guard.py",
        "self.least_count = strictest[0]",
        "self.least_count = by_party[-1, 0]",
        "models/test_disclosure.py::test_one_owner_who_enforces_is_enough_and_the_strictest_count_applies",
    ),
    Fault(
        "limits: a set that the rules empty passes",
        f"{_DISCLOSURE}/thresholds.py",
        "offered * may_be_filled + ",
        "",
        "models/test_disclosure_small_sets.py::test_the_error_is_the_same_whether_or_not_one_person_passes_a_rule[rows]",
    ),
    Fault(
        "limits: interactions have no cells",
        "mpc_service/contract/privacy/row_sets.py",
        "in plan.job.data.interactions:",
        "in []:",
        "models/test_disclosure_small_sets.py::"
        "test_each_kind_of_small_set_is_named_by_its_term[a cell of an interaction-rows]",
    ),
    Fault(
        "limits: an owner submits its rows of lowest leverage",
        f"{_DISCLOSURE}/leverage.py",
        "np.argsort(-local.leverages)",
        "np.argsort(local.leverages)",
        "models/test_disclosure_leverage.py::test_two_columns_that_differ_in_one_row_are_withheld[linear]",
    ),
    Fault(
        "limits: a correlation's lowest values are not looked at",
        f"{_DISCLOSURE}/products.py",
        "cat([places, places.neg()])",
        "cat([places, places * 0 - 2])",
        "models/test_disclosure_leverage.py::test_a_correlation_is_hidden_at_the_leverage_that_statsmodels_gives[-1-rows]",
    ),
    Fault(
        "approval: a request that still waits vouches for its twin",
        "parties/node/history.py",
        ' and bool(other["is_approved"])',
        "",
        "system/test_requests.py::test_the_wait_does_not_tell_whether_one_person_is_in_a_release_however_often_it_is_asked",
    ),
    Fault(
        "limits: no second cell is hidden",
        f"{_DISCLOSURE}/suppression.py",
        "return is_small + is_negative(later_large - is_large)",
        "return is_small + 0 * later_large",
        "models/test_disclosure_statistics.py::test_no_total_gives_a_hidden_cell_back",
    ),
    Fault(
        "limits: every point of the ROC curve is shown",
        f"{_DISCLOSURE}/suppression.py",
        "is_any(guard.is_small(differences), 0).neg() + 1",
        "is_any(guard.is_small(differences), 0) * 0 + 1",
        "models/test_disclosure_metrics.py::test_the_roc_curve_keeps_only_points_that_are_far_enough_apart[rows]",
    ),
    Fault(
        "limits: an error about a value comes first",
        "parties/data/checking.py",
        "        if self._is_fatal:\n",
        "        if self._faults:\n",
        "system/test_leaks.py::test_a_limit_comes_before_the_error_about_a_value",
    ),
    Fault(
        "limits: a new node only warns",
        "mpc_service/contract/members/enrolment.py",
        '"disclosure": "enforce"',
        '"disclosure": "warn"',
        "system/test_requests.py::test_a_new_node_enforces_whatever_else_its_policy_says_and_an_older_folder_warns",
    ),
    Fault(
        "numbers: a negative binomial fit ignores the clamp of the exponential",
        "parties/learning/glm/negative_binomial.py",
        "log_ratios[:count] + beyond_clamp",
        "log_ratios[:count]",
        "models/test_negative_binomial.py::test_an_outlier_past_the_range_of_the_exponential",
    ),
    Fault(
        "numbers: a negative binomial score is not projected off the dispersion's",
        "parties/learning/glm/negative_binomial.py",
        "white * score - of_dispersion",
        "white * score + of_dispersion",
        "models/test_negative_binomial.py::test_robust_errors_allow_for_the_dispersion_where_the_model_is_wrong",
    ),
    Fault(
        "numbers: Newton's method never shortens a step",
        "parties/learning/glm/newton.py",
        "rise + self._likelihood.value_slack",
        "rise * 0 + 1",
        "models/test_regression_cases.py::test_a_start_from_which_full_steps_diverge",
        _FALSE_REFUSAL,
    ),
    Fault(
        "numbers: a separated coefficient takes the step that follows the rounding",
        "parties/learning/glm/newton.py",
        "step - step * verdicts.is_aimless() if is_deep else step",
        "step",
        f"{_SEPARATED}[logistic-2]",
    ),
    Fault(
        "numbers: a separated coefficient that the rounding holds still is not named",
        "parties/learning/glm/diagnosis.py",
        "is_flat + is_drifting + is_held_by_rounding",
        "is_flat + is_drifting",
        f"{_SEPARATED}[poisson-4]",
    ),
    Fault(
        "numbers: a large level with one event is taken for separation",
        "parties/learning/glm/diagnosis.py",
        "is_faint + is_moved_far - trial",
        "is_faint + 1 - trial",
        f"{_LEVELS}[logistic-150000--3]",
    ),
    Fault(
        "numbers: a separated level of a large table is not named",
        "parties/learning/glm/diagnosis.py",
        "_ROUNDING_MARGIN = 32",
        "_ROUNDING_MARGIN = 0.01",
        f"{_LEVELS}[logistic-150000--3]",
    ),
    Fault(
        "numbers: the rows of a weighted fit are rounded coarsely",
        "parties/learning/glm/likelihood.py",
        " or problem.weights is not None or problem.penalty",
        " or problem.penalty",
        "models/test_separated_levels.py::test_a_level_of_tiny_weights_is_fitted_or_refused",
    ),
    Fault(
        "numbers: a negative binomial fit is released short of its optimum",
        "parties/learning/glm/negative_binomial.py",
        "understates_steps = True",
        "understates_steps = False",
        "models/test_awkward_tables.py::test_a_negative_binomial_fit_whose_steps_fall_short_is_not_released",
    ),
    Fault(
        "numbers: the rounding of Poisson's likelihood is taken for a fall",
        "parties/learning/glm/poisson.py",
        "value_slack = EXPONENTIAL_SLACK",
        "value_slack = 2.0**-20",
        "models/test_regression.py::test_rounding_of_the_likelihood_at_its_maximum_is_not_taken_for_a_fall",
    ),
    Fault(
        "numbers: Cox's hazards are not centred within strata",
        "parties/learning/glm/cox.py",
        "predictors - levels @ means.at(PRECISION)",
        "predictors",
        "models/test_exact_times.py::test_a_covariate_whose_level_differs_far_between_strata",
        _FALSE_REFUSAL,
    ),
    Fault(
        "numbers: Cox's baseline hazard may overflow",
        "parties/learning/glm/cox.py",
        "tolerance = 2.0**-16",
        "tolerance = 2.0**16",
        "models/test_exact_times.py::test_a_baseline_hazard_that_overflows_is_an_error",
    ),
    Fault(
        "numbers: a level may have next to no weight",
        "parties/learning/table/row_weights.py",
        "math.sqrt(least_weight)",
        "2.0**-20",
        "models/test_regression_options.py::test_a_level_with_next_to_no_weight_is_an_error_and_trimming_works",
    ),
    Fault(
        "disclosure: one weight may differ from all the others",
        "parties/learning/disclosure/weights.py",
        "is_small.sum() + (effective",
        "(effective",
        f"{_WEIGHTS}[one above the bottom]",
    ),
    Fault(
        "disclosure: a few weights may outweigh the rest",
        "parties/learning/disclosure/weights.py",
        " + (effective - least_rows).lt(0).at(0).sum()",
        "",
        f"{_WEIGHTS}[eight outweigh the rest]",
    ),
    Fault(
        "numbers: a negative binomial fit resumes without its dispersion",
        "parties/learning/glm/negative_binomial.py",
        'return {"excess": self._excess}',
        "return {}",
        "models/test_negative_binomial.py::test_a_checkpoint_holds_the_dispersion",
    ),
    Fault(
        "numbers: Poisson's log-likelihood overflows on a huge count",
        "parties/learning/glm/poisson.py",
        "_HEADROOM = 64",
        "_HEADROOM = 1",
        "models/test_poisson.py::test_the_log_likelihood_of_a_row_with_nearly_all_the_events_of_a_million",
    ),
    Fault(
        "numbers: Poisson's log-likelihood is that of coarsely rounded rows",
        "parties/learning/glm/poisson.py",
        "self._columns(coefficients, finely=True)",
        "self._columns(coefficients)",
        "models/test_poisson.py::test_large_residuals_in_many_rows_leave_the_log_likelihood_its_digits",
    ),
    Fault(
        "numbers: a large count takes digits from its row's inputs",
        "parties/learning/table/local_factor.py",
        "np.float64 if columns.has_label else np.float32",
        "np.float32",
        "models/test_poisson.py::test_one_huge_count_takes_no_digits_from_its_rows_inputs",
    ),
    Fault(
        "plans: a node takes the plan's word that a column is complete",
        "parties/node/admission.py",
        "if not is_complete(data, name, schema)]",
        "if False]",
        "unit/test_data.py::test_a_node_does_not_take_the_plans_word_that_a_column_is_complete",
    ),
    Fault(
        "plans: a node takes the front end's word that a plan is sound",
        "mpc_service/contract/validation/plans.py",
        "    check_plan(plan)\n    return plan\n",
        "    return plan\n",
        "unit/test_registries.py::test_a_node_checks_a_plan_against_its_kind_and_its_task",
    ),
    Fault(
        "account: exact counts are opened under enforced limits",
        f"{_DISCLOSURE}/counts.py",
        " + to_band * guard.enforces",
        "",
        "models/test_account.py::test_enforced_limits_leave_bands_from_which_no_single_row_follows",
    ),
    Fault(
        "account: a statistic opens a small count of changed values",
        f"{_DISCLOSURE}/counts.py",
        "self._changed + to_hidden + ",
        "self._changed + ",
        "models/test_account.py::test_a_statistic_hides_a_small_count_in_the_shares_too",
    ),
    Fault(
        "account: encoding can make a change that is not counted",
        "parties/data/checking.py",
        "        if unlisted:\n",
        "        if False:\n",
        "models/test_account.py::test_a_node_makes_no_change_that_the_account_lacks",
    ),
    Fault(
        "trial: its finding becomes the node's answer",
        "parties/node/requests.py",
        "                if refusal:\n",
        "                if refusal := refusal or (trial.finding and trial.finding.summary):\n",
        "unit/test_trial.py::test_under_privacy_the_answer_does_not_depend_on_the_rows",
    ),
    Fault(
        "proxy: an error quotes the URL with its password",
        "parties/transport/diagnosis.py",
        "the proxy {proxy.address} {what}",
        "the proxy {proxy.secret_url} {what}",
        "unit/test_proxy.py::test_a_fault_of_the_proxy_is_named",
    ),
]


def pytest_status(fault, tests):
    """Pytest's exit status for these tests, in a copy of the tree that has the fault, if one is given."""
    with tempfile.TemporaryDirectory(prefix="mpc-mutation-") as folder:
        for name in ("mpc_service", "parties", "tests"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        if fault:
            path = Path(folder, fault.file)
            path.write_text(path.read_text().replace(fault.right, fault.wrong))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=short", *(f"tests/{test}" for test in tests)]
        done = subprocess.run(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": folder}, capture_output=True, text=True
        )
    return done.returncode, done.stdout


def is_caught(fault):
    """The test must fail on one of its checks, or by a false refusal that is named.

    A fault that only makes the program crash shows nothing.
    """
    status, printed = pytest_status(fault, [fault.test])
    caught = status == 1 and bool(re.search(fault.symptom, printed, re.M))
    caught &= "Failure(message=" not in printed
    print(f"{'caught  ' if caught else 'SURVIVED'}  {fault.name}\n          {fault.test}", flush=True)
    if not caught:
        print(printed[-2000:], flush=True)
    return caught


def main(words):
    faults = [fault for fault in FAULTS if not words or any(word in fault.name for word in words)]
    status, printed = pytest_status(None, dict.fromkeys(fault.test for fault in faults))
    if status:
        sys.exit(f"{printed}\nThe named tests must first pass without any fault.")
    with ThreadPoolExecutor(2) as pool:
        caught = sum(pool.map(is_caught, faults))
    print(f"{caught} of {len(faults)} faults were caught.")
    sys.exit(caught < len(faults))


if __name__ == "__main__":
    main(sys.argv[1:])
