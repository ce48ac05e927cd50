"""The Python half of the R package.

It takes and gives only values that every version of reticulate converts alike. Those include no arrays or DataFrames,
since Debian's reticulate 1.28 cannot use numpy 2.
"""

import contextlib
import os
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mpc_service import Client, Finished, FinishedStudy, InputError, ServiceError

Columns = dict[str, dict[str, list[Any]]]  # Those of "texts" and those of "numbers", each by its name.

_ESTIMATES = {
    "coefficient": "estimate",
    "std. error": "std.error",
    "low": "conf.low",
    "high": "conf.high",
    "p": "p.value",
}
_RATIOS = ["ratio", "ratio.low", "ratio.high"]


@dataclass
class Session:
    """A client, with any local parties that end when it is closed."""

    client: Client
    parties: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


@dataclass
class Outcome:
    """A finished job or study. It is wrapped, since reticulate would convert a study as it does any mapping."""

    finished: Finished | FinishedStudy


def attempt(name: str, arguments: list[Any]) -> dict[str, Any]:
    """Call a function of this module, and give its value or else the message of its failure."""
    try:
        return {"value": globals()[name](*arguments)}
    except (ServiceError, OSError) as error:
        return {"error": str(error), "is_input": isinstance(error, InputError | OSError)}


def connect(url: str | None, token: str | None, ca: str | None) -> Session:
    """Prepare a connection to a front end."""
    return Session(Client(url, token, Path(ca).expanduser() if ca else None))


def start_local(tables: dict[str, Any], dataset: str, factors: list[str], options: Any) -> Session:
    """Start a party for each table. Its factors are categories, even if their levels look like numbers."""
    options = _with_integers(options or {})
    options["type"] = dict.fromkeys(factors, "category") | options.get("type", {})
    frames = {
        party: pd.DataFrame({name: _column(**own) for name, own in table.items()}) for party, table in tables.items()
    }
    parties = contextlib.ExitStack()
    with _own_libraries_first():
        return Session(parties.enter_context(Client.local(frames, dataset, **options)), parties)


@contextlib.contextmanager
def _own_libraries_first() -> Iterator[None]:
    """R's LD_LIBRARY_PATH names the system's folder, so a new Python process would load the system's libpython."""
    path = os.environ.get("LD_LIBRARY_PATH")
    if path:
        os.environ["LD_LIBRARY_PATH"] = f"{sysconfig.get_config_var('LIBDIR')}:{path}"
    try:
        yield
    finally:
        if path:
            os.environ["LD_LIBRARY_PATH"] = path


def _column(doubles: bytearray, texts: list[str] | None = None) -> Any:
    numbers = np.frombuffer(doubles)
    if texts is None:
        return np.where(np.isnan(numbers), np.nan, numbers)  # R's NA is a signalling NaN.
    return pd.Categorical.from_codes(np.where(np.isnan(numbers), 0, numbers).astype(int) - 1, texts)


def close(session: Session) -> None:
    """Stop any local parties."""
    session.parties.close()


def fit(session: Session, formula: str, kind: str | None, dataset: str | None, keys: Any, *running: Any) -> Outcome:
    """Fit a formula. `keys` has the job's `data` and `model`."""
    keys = _with_integers(keys)
    model = keys["model"] or {}
    return Outcome(session.client.train(formula, kind, dataset=dataset, data=keys["data"], **_how(*running), **model))


def run(session: Session, job: Any, *running: Any) -> Outcome:
    """Run a job or a study, from its file or its keys."""
    return Outcome(session.client.run(_with_integers(job), **_how(*running)))


def _how(key_file: str | None, fingerprint: str | None, progress: bool) -> dict[str, Any]:
    key = Path(key_file).expanduser().read_bytes() if key_file else None
    return {"key": key, "fingerprint": fingerprint, "progress": progress}


def _with_integers(value: Any) -> Any:
    """Turn whole floats into integers, since a number that is typed in R is a float."""
    if isinstance(value, dict):
        return {key: _with_integers(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def warnings_of(outcome: Outcome) -> list[str]:
    """List the warnings of a job or, each with its analysis, the warnings and the failures of a study."""
    finished = outcome.finished
    if isinstance(finished, Finished):
        return finished.result.warnings
    warnings = [f"The analysis {name} failed: {reason}" for name, reason in finished.failures.items()]
    warnings += [f"{name}: {text}" for name, own in finished.items() for text in own.result.warnings]
    return [*warnings, *finished.result.warnings]


def estimates(outcome: Outcome) -> Columns:
    """Tabulate the coefficients of a job, or of all the regressions of a study."""
    finished = outcome.finished
    analyses = {"": finished} if isinstance(finished, Finished) else finished
    rows = [(name, *row) for name, own in analyses.items() for row in _estimate_rows(own)]
    frame = pd.DataFrame(rows, columns=["analysis", "term", *_ESTIMATES.values(), *_RATIOS])
    return _columns(frame.drop(columns="analysis") if isinstance(finished, Finished) else frame, "analysis", "term")


def _estimate_rows(finished: Finished) -> Iterator[tuple[Any, ...]]:
    """Yield a row for each coefficient. As in R, a redundant one is NA. A separated one is infinite."""
    model = finished.result.model
    names = finished.table_names
    if not model or "coefficients" not in names:
        return
    table = finished.coefficients.reindex(columns=list(_ESTIMATES))
    ratios = finished.table("ratios").iloc[:, :3] if "ratios" in names else pd.DataFrame(columns=_RATIOS)
    ratios = ratios.reindex(table.index)
    prefixes = [f"{name}: " for name in model.classes or {}] or [""]
    redundant, separated, intercepts = (
        {prefix + name for prefix in prefixes for name in own}
        for own in (model.redundant, model.separated, ["intercept"])
    )
    for name, figures, own_ratios in zip(table.index, table.to_numpy(float), ratios.to_numpy(float), strict=True):
        if name in redundant or name in separated:
            estimate = np.copysign(np.inf, figures[0]) if name in separated and not model.classes else np.nan
            figures = np.array([estimate, *[np.nan] * (len(figures) - 1)])
        term = name.removesuffix("intercept") + "(Intercept)" if name in intercepts else name
        yield term, *figures, *own_ratios


def table_names(outcome: Outcome, analysis: str | None) -> list[str]:
    """Name the tables of a job, or of one of a study's analyses."""
    return _analysis(outcome, analysis).table_names


def table(outcome: Outcome, name: str, analysis: str | None) -> Columns:
    """Give one table, with the names of its rows as the first column."""
    try:
        frame = _analysis(outcome, analysis).table(name)
    except AttributeError as error:
        raise InputError(str(error)) from None
    return _columns(frame.reset_index(names="name"), "name")


def _analysis(outcome: Outcome, name: str | None) -> Finished:
    finished = outcome.finished
    if isinstance(finished, Finished):
        if name:
            raise InputError("This is the result of one job, and not of a study. Leave out analysis.")
        return finished
    if name not in finished.analyses:
        raise InputError(f"Set analysis to one that has a result: {', '.join(finished)}.")
    return finished.analyses[name]


def _columns(frame: pd.DataFrame, *texts: str) -> Columns:
    numbers = {name: own.to_numpy(float, na_value=np.nan).tolist() for name, own in frame.items() if name not in texts}
    return {"texts": {name: frame[name].tolist() for name in texts if name in frame}, "numbers": numbers}


def summary(outcome: Outcome) -> str:
    """Describe the result as the command line does."""
    return str(outcome.finished.summary())


def save(outcome: Outcome, folder: str) -> list[str]:
    """Write the result, its report and its tables, and say which file is left out, if any is."""
    return outcome.finished.save(folder)
