"""Runs R as an independent oracle."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.prerequisites import lacking


def rscript():
    """The path of Rscript."""
    return shutil.which("Rscript") or lacking("no Rscript; install the R packages that .ci/run lists")


def run_r(code, **tables):
    """The value of R code's last expression, through JSON. Each pandas table is a data frame of its name there."""
    with tempfile.TemporaryDirectory() as folder:
        for name, table in tables.items():
            table.to_csv(Path(folder, f"{name}.csv"), index=False)
        script = [
            *(f'{name} <- read.csv("{name}.csv", na.strings = "")' for name in tables),
            f"value <- local({{\n{code}\n}})",
            'jsonlite::write_json(value, "value.json", auto_unbox = TRUE, digits = NA, na = "null")',
        ]
        Path(folder, "oracle.R").write_text("\n".join(script))
        done = subprocess.run([rscript(), "--vanilla", "oracle.R"], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(Path(folder, "value.json").read_text())
