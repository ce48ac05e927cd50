"""Made-up tables: an owner who offered one would publish the schema that it was made from."""

import numpy as np
import pandas as pd
import pytest

from mpc_service.client.mock_members import MockMembers
from mpc_service.client.mock_tables import write_tables
from mpc_service.common.reading.reader import read_source
from mpc_service.common.reading.settings import Settings
from mpc_service.contract.errors import InputError, ServiceError
from mpc_service.contract.job.schema import Column, Schema
from mpc_service.contract.validation.draft import Job
from mpc_service.contract.wire.views import Dataset
from parties.data.draft import check_schema, draft_schema
from parties.data.images import pin_images

COLUMNS = {
    "patient_id": Column(type="id"),
    "dose": Column(type="number", range=(-0.02, 0.05), complete=True),
    "cost": Column(type="number", range=(0, 9000), missing=["?"]),
    "stage": Column(type="number", range=(1, 4), values=["2", "3", "4"], other=True, complete=True),
    "ward": Column(type="category", values=['East, "old"', "Süd"], other=True),
    "code": Column(type="category", values=["0389", "389"], verbatim=True),
    "admitted": Column(type="date"),
    "discharged": Column(type="date"),
    "note": Column(type="text"),
    "scan": Column(type="image"),
    "unused": Column(type="empty"),
}


def dataset(**columns):
    return Dataset(name="data", parties=dict.fromkeys(["north", "south"], Schema(rows=300, columns=COLUMNS | columns)))


@pytest.mark.parametrize(
    ("suffix", "more"),
    [
        (".csv", {}),
        (".npz", {"pixels": Column(type="array", shape=[2, 3], range=(0, 1))}),
        (".parquet", {"sum": Column(type="category", values=["=1+1", "two"])}),
    ],
)
def test_a_made_up_table_fits_its_schema(tmp_path, suffix, more):
    published = dataset(**more).parties["north"]
    file = write_tables([dataset(**more)], tmp_path)["data"]["north"]
    assert file.name == f"north{suffix}"
    settings = Settings(
        file=file, type=["code=code"], **({"separator": ",", "encoding": "utf-8"} if suffix == ".csv" else {})
    )
    source = read_source(settings)
    pin_images(source, settings, None)
    drafted = draft_schema(source)
    check_schema(published, drafted, source)
    facts = {"type", "values", "other", "complete", "missing", "verbatim", "shape"}
    for name, column in published.columns.items():
        assert drafted.columns[name].model_dump(include=facts) == column.model_dump(include=facts), name


def test_made_up_rows_are_in_range_link_and_differ_between_parties(tmp_path):
    north, south = map(pd.read_csv, write_tables([dataset()], tmp_path)["data"].values())
    assert north.dose.between(-0.02, 0.05).all()
    assert set(north.stage) == {1, 2, 3, 4}
    assert (north.discharged > north.admitted).all()
    assert north.patient_id.is_unique
    assert north.patient_id.equals(south.patient_id)
    assert abs(np.corrcoef(north.dose, south.dose)[0, 1]) < 0.3


def test_made_up_tables_never_replace_other_files(tmp_path):
    (tmp_path / "north.csv").write_text("real")
    with pytest.raises(InputError, match="Name a new folder"):
        write_tables([dataset()], tmp_path)
    with pytest.raises(ServiceError, match="no party or data set can have"):
        write_tables([Dataset(name="data", parties={"../north": dataset().parties["north"]})], tmp_path / "new")
    assert (tmp_path / "north.csv").read_text() == "real"


def test_what_the_schemas_do_not_tell_is_not_made_up(tmp_path):
    stored = Job.model_validate({"task": "evaluate", "model": {"id": "model-1"}})
    with pytest.raises(InputError, match="a stored model cannot be made up"):
        MockMembers([dataset()], [stored], tmp_path)
