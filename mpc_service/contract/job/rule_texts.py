"""A job's rules in words."""

from mpc_service.contract.job.declarations import Rule
from mpc_service.contract.job.design import level_name


def rule_text(rule: Rule | str) -> str:
    """Put an entry of `data.where` in words. An expression stands as it is written, on one line."""
    return " ".join(rule.split()) if isinstance(rule, str) else f"{rule.column} is {rule_condition(rule)}"


def rule_condition(rule: Rule) -> str:
    """Put what a rule asks of its column in words, such as "at least 35"."""
    tests = []
    if rule.among:
        tests.append(f"one of {', '.join(map(level_name, rule.among))}")
    if rule.not_in:
        tests.append(f"none of {', '.join(map(level_name, rule.not_in))}")
    if rule.at_least is not None:
        tests.append(f"at least {level_name(rule.at_least)}")
    if rule.at_most is not None:
        tests.append(f"at most {level_name(rule.at_most)}")
    return " and ".join(tests)
