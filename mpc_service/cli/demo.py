"""The demo's job and data: the Wisconsin breast cancer measurements of Wolberg, Street and Mangasarian."""

import csv
from importlib.metadata import distribution
from pathlib import Path

from mpc_service.contract.validation.draft import Job

INTRODUCTION = (
    "Three clinics hold 569 biopsies between them, and want to know what marks a tumour as malignant.\n"
    "Each keeps its own rows. They fit one logistic regression on secret shares.\n"
)
_CLINICS = {"north": slice(0, 250), "south": slice(250, 450), "west": slice(450, None)}
_FORMS = ("mean_{}", "{}_error", "worst_{}")
_MEASURES = "radius texture perimeter area smoothness compactness concavity concave_points symmetry fractal_dimension"

# An odds ratio is for one unit of its column. Three of these vary by only hundredths, so they are given smaller units.
JOB = Job.model_validate(
    {
        "title": "What marks a breast tumour as malignant",
        "formula": "malignant ~ radius + texture + smoothness_per_0.01 + concavity_per_0.1 + symmetry_per_0.01",
        "data": {
            "derive": {
                "malignant": "diagnosis == 'malignant'",
                "radius": "mean_radius",
                "texture": "mean_texture",
                "smoothness_per_0.01": "mean_smoothness / 0.01",
                "concavity_per_0.1": "mean_concavity / 0.1",
                "symmetry_per_0.01": "mean_symmetry / 0.01",
            },
            "incomplete": "drop",
            "holdout": 0.2,
        },
        "model": {"kind": "logistic"},
    }
)


def write_clinics(folder: Path) -> dict[str, Path]:
    """Write each clinic's rows as a CSV file in `folder`, and return the files by the clinics' names."""
    # The table is read as a file, since importing scikit-learn would take seconds.
    table = distribution("scikit-learn").locate_file("sklearn/datasets/data/breast_cancer.csv")
    first_line, *lines = csv.reader(table.read_text().splitlines())
    diagnoses = first_line[2:]  # The numbers of rows and of columns come first.
    header = [form.format(measure) for form in _FORMS for measure in _MEASURES.split()]
    header.append("diagnosis")
    rows = [[*map(float, values), diagnoses[int(target)]] for *values, target in lines]
    files = {name: folder / f"{name}.csv" for name in _CLINICS}
    for name, path in files.items():
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows[_CLINICS[name]]])
    return files
