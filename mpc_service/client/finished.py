"""What the client gives back for a job that succeeded."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mpc_service.client import display
from mpc_service.contract.errors import InputError
from mpc_service.contract.kinds import kind_named
from mpc_service.contract.models import adapters
from mpc_service.contract.results import summary
from mpc_service.contract.results.result import Result

if TYPE_CHECKING:
    import pandas as pd

    from mpc_service.common.inference import Predictor, Table
    from mpc_service.common.language.model import TextGenerator


class _Text(str):
    def __repr__(self) -> str:
        """A notebook then shows it as it would print."""
        return str(self)


class Finished:
    """The verified result of a job, with its model if one was released to you.

    `Client.train`, `Client.run` and `Client.finished` return one. The model is used as a fitted estimator of
    scikit-learn is, and the names that end in an underscore mean what they do there.

    Attributes:
        result: The whole result.
        onnx: The model in ONNX, or empty bytes if none was released.
        adapter: A language model's adapter as a ZIP archive, or empty bytes.
        json: The result as the text that `save` writes and `mpc-service verify` checks.
        made_up: Whether the job ran on mock tables. Its summary and its files then say so.
    """

    def __init__(self, sealed: bytes, onnx: bytes, made_up: bool = False) -> None:
        """Wrap a result that the client has verified.

        Args:
            sealed: The result's JSON, as it was signed.
            onnx: The model that the parties' shares give, or empty bytes.
            made_up: Whether the job ran on mock tables.
        """
        self.made_up = made_up
        self.result = Result.model_validate_json(sealed)
        is_adapter = bool(self.result.model and kind_named(self.result.model.kind).is_pretrained)
        self.onnx = b"" if is_adapter else onnx
        self.adapter = onnx if is_adapter else b""
        self.json = json.dumps(json.loads(sealed), indent=2, ensure_ascii=False)  # With just the keys that were sealed.

    def __repr__(self) -> str:
        """Name what was computed, and the job's ID."""
        return f"<{summary.heading(self.result)}, {self.result.id}>"

    @property
    def model_id(self) -> str:
        """The model's ID, which later jobs give as `model.id`."""
        if not self.result.model:
            raise InputError("This result has no model.")
        return self.result.model.id

    def summary(self) -> str:
        """Describe the result as the command line does.

        Returns:
            Its tables, facts and warnings as plain text.
        """
        return _Text(display.result_text(self.result, width=120, made_up=self.made_up))

    @property
    def table_names(self) -> list[str]:
        """The names that `table` takes for this result."""
        return list(summary.tables_of(self.result))

    def table(self, name: str) -> "pd.DataFrame":
        """Get one of the result's tables.

        Args:
            name: One of `table_names`, such as `"coefficients"`, `"ratios"`, `"terms"`, `"statistics"` or `"metrics"`.

        Returns:
            The table, indexed by the names of its rows. An interval takes two columns.

        Raises:
            AttributeError: This result has no such table.
        """
        import pandas as pd

        tables = summary.tables_of(self.result)
        if name not in tables:
            raise AttributeError(f"This result has no {name}. Its tables are: {', '.join(tables) or 'none'}.")
        flat = tables[name].flat()
        return pd.DataFrame(
            [cells for _, cells in flat.rows], index=[key for key, _ in flat.rows], columns=flat.columns
        )

    @property
    def coefficients(self) -> "pd.DataFrame":
        """A regression's coefficients, with any standard errors, confidence intervals and p-values."""
        return self.table("coefficients")

    @property
    def metrics(self) -> "pd.DataFrame":
        """The model's metrics on the held-out or evaluated rows."""
        return self.table("metrics")

    @property
    def statistics(self) -> "pd.DataFrame":
        """The values that a job with `task: statistics` computed."""
        return self.table("statistics")

    @property
    def coef_(self) -> "pd.Series[float]":
        """The coefficients without intercepts, by the names of the model's inputs and in the raw columns' units."""
        values = self.coefficients["coefficient"]
        return values[~values.index.str.fullmatch("(.*: )?intercept")]

    @property
    def intercept_(self) -> float:
        """The intercept of a regression that has exactly one."""
        if not self.result.model or self.result.model.intercept is None:
            raise AttributeError("This result has no single intercept. See its coefficients.")
        return self.result.model.intercept

    @property
    def feature_importances_(self) -> "pd.Series[float]":
        """The importance of each feature to a model of trees."""
        return self.table("importances").iloc[:, 0]

    @property
    def classes_(self) -> NDArray[Any]:
        """A classifier's classes, in the order of the columns of `predict_proba`."""
        return self._predictor.classes_

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The names of the raw columns that the model needs."""
        return self._predictor.feature_names_in_

    def predict(self, table: "Table") -> NDArray[Any]:
        """Apply the released model to new rows, on this machine.

        Args:
            table: A DataFrame or a dictionary of raw columns. They are found by name, and others are ignored.

        Returns:
            For each row its class, its number, its expected count or its relative hazard.

        Raises:
            InputError: No model was released to you, or the table lacks a column.
        """
        return self._predictor.predict(table)

    def predict_proba(self, table: "Table") -> NDArray[np.float64]:
        """Estimate the probability of each class for new rows, on this machine.

        Args:
            table: A DataFrame or a dictionary of raw columns, as for `predict`.

        Returns:
            A row for each row of the table, and a column for each of `classes_`.
        """
        return self._predictor.predict_proba(table)

    def score(self, table: "Table", labels: ArrayLike) -> float:
        """Measure the released model on labelled rows, on this machine.

        Args:
            table: A DataFrame or a dictionary of raw columns, as for `predict`.
            labels: The true label of each row, spelt as the owners' labels were.

        Returns:
            The accuracy of a classifier, or R² for a model that predicts a number.
        """
        return self._predictor.score(table, labels)

    def generate(self, prompt: str | Sequence[Mapping[str, str]] = "", max_new_tokens: int = 128) -> str:
        """Complete a prompt with the released language model, on this machine. This needs the extra `language`.

        Args:
            prompt: A prompt, the start of a document, a user's message, or a chat's messages.
            max_new_tokens: The most tokens to write.

        Returns:
            The new text, by greedy decoding.
        """
        return self._generator.generate(prompt, max_new_tokens)

    def save(self, folder: str | os.PathLike[str], report: bool = True) -> list[str]:
        """Write `result.json`, `report.html`, `tables.docx`, `tables/*.csv` and any `model.onnx` or `adapter/`.

        If no such model was released, one that is there already is renamed, so that it is not taken for this result's.

        Args:
            folder: Where to write them. It is created if need be.
            report: Whether to write the report and its tables too.

        Returns:
            A sentence for each file that could not be written. The report says the same.
        """
        from mpc_service.common.pages.files import set_aside, write_files

        path = Path(folder)
        path.mkdir(parents=True, exist_ok=True)
        (path / "result.json").write_text(self.json + "\n", encoding="utf-8")
        model_file = path / "model.onnx"
        if self.onnx:
            (path / "made-up-model.onnx" if self.made_up else model_file).write_bytes(self.onnx)
        if self.made_up or not self.onnx:
            set_aside(model_file)
        if self.adapter:
            adapter_folder = path / (f"made-up-{adapters.FOLDER}" if self.made_up else adapters.FOLDER)
            adapter_folder.mkdir(exist_ok=True)
            for name, content in adapters.unzipped(self.adapter).items():
                (adapter_folder / name).write_bytes(content)
        if (self.made_up or not self.adapter) and (path / adapters.FOLDER / adapters.USAGE_FILE).exists():
            set_aside(path / adapters.FOLDER)
        return write_files(path, self.result, self.made_up) if report else []

    @cached_property
    def _predictor(self) -> "Predictor":
        from mpc_service.common.inference import Predictor

        if self.adapter:
            raise InputError("This is a language model. Use generate().")
        if not self.onnx:
            raise InputError("This job released no model to you. For a secret one, run a job with task: predict.")
        return Predictor(self.onnx)

    @cached_property
    def _generator(self) -> "TextGenerator":
        if not self.adapter:
            raise InputError("This job released no language model to you.")
        from mpc_service.common.language.model import TextGenerator

        return TextGenerator(adapters.unzipped(self.adapter))
