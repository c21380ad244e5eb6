"""Measures finding an item by its title among a million, against pandas on the same titles.

The titles are generated: five words of a Zipf vocabulary, with an accent in one title of twenty.
"""

import argparse
from functools import partial
from statistics import median

import numpy as np
import pandas as pd
from common import cpu_seconds, hardware, print_table

import mindrec

WORDS = 20_000
WORDS_PER_TITLE = 5
REPEATS = 5
K = 8  # as the console's suggestions


def generated_titles(count: int, rng: np.random.Generator) -> tuple[pd.Series, list[str]]:
    """Returns the titles, and the words from the commonest to the rarest."""
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = ["".join(rng.choice(letters, rng.integers(4, 10))).title() for _ in range(WORDS)]
    odds = 1 / np.arange(1, WORDS + 1)
    chosen = rng.choice(WORDS, (count, WORDS_PER_TITLE), p=odds / odds.sum())
    titles = pd.Series([" ".join(row) for row in np.array(words, object)[chosen].tolist()])
    return titles.mask(rng.random(count) < 0.05, titles + " Café"), words


def by_pandas(titles: pd.Series, text: str) -> pd.Series:
    """Finds the titles with all of the words, in any case. It neither ranks nor folds accents."""
    for word in text.split():
        titles = titles[titles.str.contains(word, case=False, regex=False)]
    return titles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000)
    count = parser.parse_args().items
    titles, words = generated_titles(count, np.random.default_rng(0))
    items = pd.DataFrame({"item_id": np.arange(1, count + 1)})
    events = mindrec.demo_data(users=100).events
    config = mindrec.Config(dim=4, epochs=1, encoder_layers=0)
    model = mindrec.Recommender(config, device="cpu", index="exact")
    model.fit(events, item_features=items.assign(group="all"))
    model.set_items(items.assign(title=titles, stock=1))

    def milliseconds(text: str) -> float:
        return 1000 * cpu_seconds(partial(model.find_items, text, k=K))

    print(f"CPU time among {count:,} items ({hardware()})\n")
    print(f"the first search: {milliseconds(words[0]):.0f} ms")
    model.set_items(items[:100].assign(stock=0))
    print(f"the first after a change of stock: {milliseconds(words[0]):.0f} ms\n")
    searches = {
        "one letter": "e",
        "the commonest word": words[0].lower(),
        "a rare word": words[-1].lower(),
        "a whole title": titles.iloc[-1].lower(),
        "no match": "0 0",
    }
    rows = []
    for name, text in searches.items():
        matches = by_pandas(titles, text)
        assert len(model.find_items(text, k=K)) == min(K, len(matches))
        pairs = [
            (milliseconds(text), 1000 * cpu_seconds(partial(by_pandas, titles, text)))
            for _ in range(REPEATS)
        ]
        ours, theirs = map(median, zip(*pairs, strict=True))
        figures = {"ms": round(ours), "pandas' ms": round(theirs), "ratio": round(ours / theirs, 2)}
        rows.append({"search": name, "matches": f"{len(matches):,}", **figures})
    print_table(rows)


if __name__ == "__main__":
    main()
