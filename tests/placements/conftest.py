import copy

import pandas as pd
import pytest

from tests.serving.conftest import open_server  # noqa: F401


@pytest.fixture(scope="session")
def stocked_grocer(grocer_model):
    """Shared between tests: don't change it. Every tenth item is sold out."""
    items = pd.DataFrame({"item_id": range(1, 141)})
    items["stock"] = items["item_id"] % 10
    items["brand"] = "brand " + (items["item_id"] % 7).astype(str)
    return copy.copy(grocer_model).set_items(items)


@pytest.fixture
def shop(stocked_grocer):
    return copy.copy(stocked_grocer)


@pytest.fixture
def folder(shop, tmp_path):
    shop.save(tmp_path / "model")
    return tmp_path / "model"
