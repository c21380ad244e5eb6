"""Finding items by title, and their cards."""

import pandas as pd
import pytest

import mindrec
from mindrec.questions.finding import cards_of


def found(model, text, **options):
    return model.find_items(text, **options)["item_id"].tolist()


def test_words_match_in_any_order_case_and_accents(own_grocer):
    titles = {1: "Crème Brûlée (large)", 2: "BRULEE torch", 3: "Torch", 4: "100% a.b*", 5: "緑茶"}
    titles |= {6: None, 900: "Old torch 7"}
    own_grocer.set_items(pd.DataFrame(titles.items(), columns=["item_id", "title"]))
    assert found(own_grocer, "  (LARGE) creme") == [1]
    assert found(own_grocer, "brûlée") == [2, 1]
    assert found(own_grocer, "torch") == [3, 2, 900]
    assert found(own_grocer, "茶") == [5]
    assert found(own_grocer, "% a.b*") == [4]
    assert found(own_grocer, ".*") == found(own_grocer, "torch creme") == []
    assert found(own_grocer, "7")[0] == 7
    assert own_grocer.find_items("6", k=1, attributes=["aisle", "title"]).to_numpy().tolist() == [
        [6, "6", "bakery"]
    ]


def test_the_most_clicked_of_many_matches_come_first(grocer_model, grocer):
    clicks = grocer.events["item_id"].value_counts()
    fish = clicks[clicks.index.isin(range(61, 81))]
    assert clicks[found(grocer_model, "fish", k=5)].tolist() == fish.head(5).tolist()
    assert clicks[found(grocer_model, "", k=3)].tolist() == clicks.head(3).tolist()


def test_a_search_follows_a_change_of_title(own_grocer):
    assert found(own_grocer, "kelp") == []
    own_grocer.set_items(pd.DataFrame({"item_id": [9], "title": "Kelp"}))
    assert found(own_grocer, "kelp") == [9]


@pytest.mark.parametrize("text", [5, "a" * 1001, "a b " * 11, "\ud800"])
def test_a_faulty_search_is_refused(grocer_model, text):
    with pytest.raises(mindrec.MindrecError):
        grocer_model.find_items(text)


def test_a_card_has_only_a_picture_that_is_safe_to_show(own_grocer):
    pictures = {
        "https://shop.test/w_9,h_9/a.jpg": "https://shop.test/w_9,h_9/a.jpg",
        " http://shop.test/a.jpg, http://shop.test/b.jpg": "http://shop.test/a.jpg",
        "https://shop.test/a.jpg|https://shop.test/b.jpg": "https://shop.test/a.jpg",
        "https://shop.test/red mug.jpg": "https://shop.test/red mug.jpg",
        "data:image/png;base64,AAAA": "data:image/png;base64,AAAA",
        "javascript:alert('https://shop.test')": None,
        "data:text/html,x": None,
        "file:///a.jpg": None,
    }
    items = pd.DataFrame(
        {"item_id": range(1, 9), "Image Alt Text": "x", "Image Src": list(pictures)}
    )
    own_grocer.set_items(items.assign(**{"Compare At Price": 9.0, "Variant Price": 2.5}))
    *cards, unknown = cards_of(own_grocer.engine, [*range(1, 9), "gone"])
    assert [card.picture for card in cards] == list(pictures.values())
    assert {card.price for card in cards} == {2.5}
    assert (unknown.title, unknown.is_known) == ("gone", False)
