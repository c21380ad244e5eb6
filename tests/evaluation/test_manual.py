import pytest

from tests.release.pages import folders_to_run


@pytest.mark.parametrize("folder", folders_to_run("evaluating"))
def test_the_examples_of_the_page_on_evaluating_run(run_page, folder):
    assert run_page(folder / "evaluating.md") == 7
