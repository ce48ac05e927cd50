"""What the client gives back for a study, and how a study's result is verified."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mpc_service.client import display
from mpc_service.client.finished import Finished
from mpc_service.contract import receipts
from mpc_service.contract.errors import JobError
from mpc_service.contract.job.parsing import near, refuse_repeated_keys
from mpc_service.contract.plan.study_part import Heading
from mpc_service.contract.receipts import VerificationError, Verified
from mpc_service.contract.results import summary
from mpc_service.contract.results.study import StudyResult, study_result

ANALYSES_FOLDER = "analyses"


class FinishedStudy(Mapping[str, Finished]):
    """The verified results of a study: a mapping from the name of each analysis that succeeded to its `Finished`.

    Attributes:
        result: The whole result, with the likelihood-ratio tests and any privacy guarantee.
        analyses: The same mapping, as a dictionary.
        failures: Why each of the other analyses has no result.
        json: The result as the text that `save` writes and `mpc-service verify` checks.
        made_up: Whether the study ran on mock tables. Its summary and its files then say so.
    """

    def __init__(self, content: bytes, verified: Mapping[str, Verified]) -> None:
        """Wrap a result that the client has verified.

        Args:
            content: The study's result in JSON.
            verified: What each analysis's receipts vouch for.
        """
        document = json.loads(content)
        self.result = StudyResult.model_validate_json(content)
        self.made_up = any(summary.MADE_UP in own.plan.notes for own in verified.values())
        self.analyses = {
            name: Finished(json.dumps(document["analyses"][name]).encode(), own.onnx, self.made_up)
            for name, own in verified.items()
        }
        self.failures = self.result.failures
        self.json = json.dumps(document, indent=2, ensure_ascii=False)

    def __getitem__(self, name: str) -> Finished:
        """Give one analysis's result. The `KeyError` for one that failed says why it did."""
        if name in self.failures:
            raise KeyError(f"{name} has no result. {self.failures[name]}")
        if name not in self.analyses:
            raise KeyError(f"The study has no analysis {name!r}{near(str(name), self.analyses)}.")
        return self.analyses[name]

    def __iter__(self) -> Iterator[str]:
        """Give the names of the analyses that succeeded, in the study's order."""
        return iter(self.analyses)

    def __len__(self) -> int:
        """Count the analyses that succeeded."""
        return len(self.analyses)

    def __repr__(self) -> str:
        """Name the study's ID and its analyses, and those that failed."""
        failed = f"; no result for {', '.join(self.failures)}" if self.failures else ""
        return f"<{'made-up ' * self.made_up}{self.result.id}: {', '.join(self.analyses)}{failed}>"

    def summary(self) -> str:
        """Describe the study as the command line does.

        Returns:
            Each analysis's tables, facts and warnings as plain text.
        """
        return display.result_text(self.result, width=120, made_up=self.made_up)

    def save(self, folder: str | os.PathLike[str]) -> list[str]:
        """Write `result.json`, one report with its tables, and each analysis's result and model in `analyses/NAME`.

        The folder of an analysis that this study has no result for is moved to `earlier`, so that it is not taken for
        this study's.

        Args:
            folder: Where to write them. It is created if need be.

        Returns:
            A sentence for each file that could not be written.
        """
        from mpc_service.common.pages.files import write_files

        path = Path(folder)
        for stale in sorted(path.glob(f"{ANALYSES_FOLDER}/*/result.json")):
            if stale.parent.name not in self.analyses:
                _set_aside(stale, path / "earlier")
        for name, finished in self.analyses.items():
            finished.save(path / ANALYSES_FOLDER / name, report=False)
        (path / "result.json").write_text(self.json + "\n", encoding="utf-8")
        return write_files(path, self.result, self.made_up)


def _set_aside(result: Path, earlier: Path) -> None:
    digest = hashlib.sha256(result.read_bytes()).hexdigest()[:8]
    target = earlier / f"{result.parent.name}-{digest}"
    target.mkdir(parents=True, exist_ok=True)
    for file in result.parent.iterdir():
        file.replace(target / file.name)
    result.parent.rmdir()


def is_study_result(content: bytes) -> bool:
    """Tell whether a result's JSON is that of a study, and not of one job."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict) and "analyses" in document


def verify_study(content: bytes, fingerprint: str | None = None) -> dict[str, Verified]:
    """Check each analysis of a study's result as `receipts.verify` does, and all that is said of them together.

    Nobody signs the study's own warnings, or the reasons for its failures. Raises `VerificationError`.
    """
    try:
        document = json.loads(content, object_pairs_hook=refuse_repeated_keys)
        stated = StudyResult.model_validate_json(content)
    except (ValueError, RecursionError):
        raise VerificationError("it is not the result of a study") from None
    if unknown := sorted(document.keys() - StudyResult.model_fields.keys()):
        raise VerificationError(f"a study's result has no {unknown[0]!r}")
    sealed = {name: json.dumps(own) for name, own in document["analyses"].items()}
    verified = {name: receipts.verify(text.encode(), fingerprint) for name, text in sealed.items()}
    for name, own in verified.items():
        _check_place(stated, name, own)
    try:
        expected = study_result(stated.id, {}, sealed, stated.failures, [])
    except JobError:
        raise VerificationError("its analyses' guarantees do not compose") from None
    figures: dict[str, Any] = {"likelihood_ratio_tests": True, "privacy": {"epsilon", "delta", "unit", "noise"}}
    if not receipts.agree(stated.model_dump(include=figures), expected.model_dump(include=figures)):
        raise VerificationError("its tests or its guarantee are not what its analyses give")
    return verified


def _check_place(stated: StudyResult, name: str, own: Verified) -> None:
    """Check that the parties ran an analysis under this name in this study, of which none is left unmentioned."""
    part = own.plan.study
    if not part or (part.id, part.analysis, part.job_id) != (stated.id, name, own.plan.id):
        raise VerificationError(f"the result given as {name} is not that analysis of {stated.id}")
    for key in Heading.model_fields:
        if getattr(part, key) != getattr(stated, key):
            raise VerificationError(f"its {key} is not the one that the parties approved")
    if sorted([*stated.analyses, *stated.failures]) != sorted(part.analyses):
        raise VerificationError(f"it does not account for each of {', '.join(part.analyses)} once")
