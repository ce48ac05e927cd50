"""Faults in what keeps a large job from overflowing, and its owners' values inside their nodes' folders."""

from planted import Fault

_JOBS = "models/test_large_jobs.py::"
_COUNTS = _JOBS + "test_thirty_million_rows_overflow_no_count_sum_or_log_likelihood"
_TABLES = "unit/test_large_tables.py::"

FAULTS = [
    Fault(
        "large jobs: the log-likelihood is opened whole",
        "mpc_service/contract/models/scaling.py",
        "max(1, size >> 21)",
        "1",
        _COUNTS + "[common]",
    ),
    Fault(
        "large jobs: the degrees of freedom get fractional bits",
        "parties/learning/glm/linear.py",
        "problem.kept.sum().at(0)",
        "problem.kept.sum()",
        _COUNTS + "[number]",
    ),
    Fault(
        "large jobs: a leverage is compared times the size",
        "parties/learning/disclosure/leverage.py",
        "(leverages - MAX_LEVERAGE * gram.size) * (1 / gram.size)",
        "leverages - MAX_LEVERAGE * gram.size",
        _JOBS + "test_one_row_in_thirty_million_is_held_to_the_limit_on_leverage",
        "disclosure limit 'leverage'",
    ),
    Fault(
        "large jobs: an owner's threshold is cut to two million",
        "parties/learning/local/counts.py",
        "limits.LARGE_ROWS if own.plan.is_large else limits.ROWS",
        "limits.ROWS",
        _JOBS + "test_a_threshold_of_millions_of_rows_is_kept",
    ),
    Fault(
        "large jobs: a few rows are fitted in sums over millions",
        "mpc_service/contract/models/scaling.py",
        "return size >> 15",
        "return 0",
        _JOBS + "test_a_few_rows_of_thirty_million_are_refused_and_a_thousand_keep_their_digits",
    ),
    Fault(
        "large jobs: one with a holdout is let through",
        "mpc_service/contract/validation/large_jobs.py",
        "if data.holdout:",
        "if False:",
        _TABLES + "test_every_other_job_keeps_the_lower_limit_and_is_told_how_to_pass_it",
    ),
    Fault(
        "large jobs: values are spooled outside the node's folder",
        "mpc_service/common/spool.py",
        "dir=self.folder, ",
        "",
        _TABLES + "test_a_table_is_the_same_whatever_the_batches_and_the_memory",
    ),
]
