"""The recipes that start from published models run as written, and print what they show."""

import shutil

import pytest
import torch
from pages import pages, run_page


@pytest.mark.parametrize("page", pages(with_models=True), ids=lambda page: page.stem)
def test_recipe_runs(page, tmp_path, monkeypatch, capsys):
    # A model that runs in bfloat16 gives other states on each kind of processor.
    # The probe's text is the manual of whichever Python runs it.
    tolerance = {"bfloat16-model": 2e-2, "probe": 0.15}.get(page.stem, 2e-3)
    # Recipes turn gradients off, and leave hundreds of megabytes.
    with torch.enable_grad():
        run_page(page, tmp_path, monkeypatch, capsys, tolerance)
    shutil.rmtree(tmp_path)
