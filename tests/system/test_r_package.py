"""The R package, installed as a user installs it, gives R's own fits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.r import rscript

HERE = Path(__file__).parent


@pytest.mark.slow
def test_the_r_package_installs_and_agrees_with_glm(tmp_path):
    library = tmp_path / "library"
    library.mkdir()
    environment = os.environ | {"R_LIBS": str(library), "RETICULATE_PYTHON": sys.executable, "LC_ALL": "C.UTF-8"}
    install = [Path(rscript()).with_name("R"), "CMD", "INSTALL", "--no-byte-compile", HERE.parents[1] / "r"]
    for command in (install, [rscript(), "--vanilla", HERE / "r_package.R"]):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Test passed") == 5, done.stdout
