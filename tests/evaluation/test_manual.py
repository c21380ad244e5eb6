import pytest

from tests.release.pages import folders_to_run, shorten_training


@pytest.mark.parametrize("folder", folders_to_run("evaluating"))
def test_the_examples_of_the_page_on_evaluating_run(run_page, folder, monkeypatch):
    shorten_training(monkeypatch)
    assert run_page(folder / "evaluating.md") == 7
