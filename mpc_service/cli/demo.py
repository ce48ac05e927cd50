"""The demo's data and job: the Wisconsin breast cancer measurements (Wolberg, Street and Mangasarian), dealt out."""

import csv
from pathlib import Path

from mpc_service.contract.job import Job

INTRODUCTION = (
    "Three clinics hold 569 biopsies between them, and want to know what marks a tumour as malignant.\n"
    "Each keeps its own rows. They fit one logistic regression on secret shares.\n"
)
_CLINICS = {"north": slice(0, 250), "south": slice(250, 450), "west": slice(450, None)}
_FEATURES = ("mean radius", "mean texture", "mean smoothness", "mean concavity", "mean symmetry")

JOB = Job.model_validate(
    {
        "data": {
            "features": {name.replace(" ", "_"): {"type": "number"} for name in _FEATURES},
            "label": {"column": "diagnosis", "type": "binary", "negative": ["benign"], "positive": ["malignant"]},
        },
        "model": {"kind": "logistic"},
    }
)


def write_clinics(folder: Path) -> dict[str, Path]:
    from sklearn.datasets import load_breast_cancer  # Slow to import, and `up` often has no use for it.

    data = load_breast_cancer()
    header = [*(name.replace(" ", "_") for name in data.feature_names), "diagnosis"]
    rows = [[*row, data.target_names[target]] for row, target in zip(data.data.tolist(), data.target, strict=True)]
    files = {name: folder / f"{name}.csv" for name in _CLINICS}
    for name, path in files.items():
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows[_CLINICS[name]]])
    return files
