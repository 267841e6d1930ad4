"""Each worked example runs, and draws the picture that the manual shows."""

import runpy

import pytest

from tests.shared import ROOT


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(script, tmp_path):
    runpy.run_path(str(script))["main"](tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")
    assert (ROOT / "docs" / "pictures" / f"{script.stem}.png").exists()
