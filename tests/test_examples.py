"""The scripts in examples/, and what the docs say of them."""

import runpy
from pathlib import Path
from types import SimpleNamespace

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name):
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__"))


def test_a_plain_gradient_shows_its_image_and_a_noisy_sum_does_not():
    found = run("leaks/gradient")
    assert found.plain > 0.999
    assert abs(found.noisy) < 0.05


def test_scrambled_images_come_back():
    found = run("leaks/scrambling")
    assert found.ours > 0.7 > 0.4 > found.others


def test_filters_hide_no_membership():
    found = run("leaks/filters")
    assert found.labels_only > 0.6
    assert found.refusals == 1
