"""Restoring a member's folder from an archive."""

import io
import tarfile

import pytest

from mpc_service.common import backup, enrolment
from mpc_service.common.home import Home
from mpc_service.contract.errors import InputError


@pytest.fixture(autouse=True)
def without_extraction_filters(monkeypatch):
    """Debian 12's Python is 3.11.2, and `tarfile` got its filters in 3.11.4."""
    monkeypatch.delattr(tarfile, "data_filter", raising=False)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_is_restored_without_tarfiles_filters(tmp_path):
    old, new = Home(tmp_path / "old"), Home(tmp_path / "new")
    enrolment.initialise(old, "north", "party", None)
    old.write("results/job-1/result..json", b"{}")
    backup.back_up(old, tmp_path / "saved.tgz")
    backup.restore(new, tmp_path / "saved.tgz")
    assert files_in(new.path) == files_in(old.path) | {backup.RESTORED: b""}


@pytest.mark.parametrize("name", ["../outside", "data/../../outside", "../beside/../new/file", "{}/outside", "."])
def test_an_archive_with_a_name_outside_the_folder_is_refused_before_anything_is_written(tmp_path, name):
    with tarfile.open(tmp_path / "saved.tgz", "w:gz") as tar:
        for member in ("key.pem", name.format(tmp_path), "card.json"):
            tar.addfile(tarfile.TarInfo(member), io.BytesIO())
    with pytest.raises(InputError, match="outside"):
        backup.restore(Home(tmp_path / "new"), tmp_path / "saved.tgz")
    assert [path.name for path in tmp_path.iterdir()] == ["saved.tgz"]
