"""The pages that need no download run as written, and print what they show. tests/peers has the others."""

import pytest
from pages import pages, run_page


@pytest.mark.parametrize("page", pages(with_models=False), ids=lambda page: page.stem)
def test_page_runs(page, tmp_path, monkeypatch, capsys):
    run_page(page, tmp_path, monkeypatch, capsys)
