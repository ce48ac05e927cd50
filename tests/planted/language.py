"""Faults in a language model's sensitivity, timing, accounting and admission."""

from planted import Fault

_SUMS = "parties/learning/language/sums.py"
_DRAWING = "parties/learning/language/drawing.py"
_TESTS = "unit/test_language_sums.py"
_LONGEST = f"{_TESTS}::test_the_longest_person_moves_the_gradients_by_the_clip_and_the_work_by_the_caps[llama]"
_WHATEVER = f"{_TESTS}::test_whatever_the_network_gives_for_one_person_the_sums_move_within_their_sensitivity"
_STEERING = f"{_TESTS}::test_no_rule_or_code_changes_the_windows_that_are_worked_on"

FAULTS = [
    Fault(
        "language: a person's rows are units of their own",
        "parties/data/text_units.py",
        "unit = row if table.groups is None else int(table.groups[row])",
        "unit = row",
        _LONGEST,
    ),
    Fault(
        "language: a gradient is not clipped",
        "parties/privacy/clipping.py",
        "clip / max(norm, clip) * 2.0**GRADIENT_SCALE",
        "2.0**GRADIENT_SCALE",
        _LONGEST,
    ),
    Fault(
        "language: a row's windows are not capped",
        _DRAWING,
        "min(len(windows), self._most_windows)",
        "len(windows)",
        _LONGEST,
    ),
    Fault(
        "language: a gradient that is not finite is summed",
        "parties/privacy/clipping.py",
        "if not np.isfinite(norm):",
        "if False:",
        f"{_WHATEVER}[nan]",
    ),
    Fault(
        "language: a long text weighs more in the perplexity than is accounted",
        _SUMS,
        "min(1, tokens / required(privacy.tokens_per_unit))",
        "tokens / required(privacy.tokens_per_unit)",
        f"{_WHATEVER}[1e+30]",
    ),
    Fault(
        "language: rows that the job leaves out are skipped",
        _DRAWING,
        "for row in rows]",
        "for row in rows if row.is_used]",
        f"{_STEERING}[task0]",
    ),
    Fault(
        "language: a row that the job leaves out is learnt",
        _SUMS,
        "gradient += row.is_used * self",
        "gradient += self",
        f"{_STEERING}[task0]",
    ),
    Fault(
        "language: a rule can choose the holdout",
        "mpc_service/contract/kinds/language.py",
        "if data.holdout_rule:",
        "if False:",
        "unit/test_language_plans.py::test_a_rule_cannot_choose_the_holdout",
    ),
    Fault(
        "language: a text can hold a special token",
        "mpc_service/common/language/windows.py",
        "self._marked_up(self._defused(text))",
        "self._marked_up(text)",
        "unit/test_language_models.py::test_a_special_token_in_a_text_stays_text",
    ),
    Fault(
        "language: the weights are not under the digest",
        "mpc_service/common/language/files.py",
        "digest_of(files)",
        'digest_of({"config.json": files["config.json"]})',
        "unit/test_language_models.py::test_a_copy_that_differs_in_any_file_is_refused",
    ),
    Fault(
        "language: an owner runs a model that its policy does not list",
        "parties/node/policy.py",
        "if not {settings.base, pinned, ANYBODY} & set(self.language_models):",
        "if False:",
        "system/test_language.py::test_a_model_that_an_owner_cannot_run_is_refused_and_nothing_is_charged",
    ),
    Fault(
        "language: the steps get no noise",
        "parties/learning/aggregated/federated.py",
        "mechanism.opened(own_sum, clipping.GRADIENT_SCALE)",
        "sums.opened(own_sum) * 2.0**-clipping.GRADIENT_SCALE",
        "models/test_language.py::test_the_adapter_has_the_accounted_noise_and_the_job_its_quoted_cost",
    ),
]
