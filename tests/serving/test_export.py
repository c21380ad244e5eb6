import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from mindrec.serving.export import export

WITHOUT_TORCH = """
import json, sys
sys.modules["torch"] = None
import faiss, numpy as np, onnxruntime, pandas as pd

folder, histories = sys.argv[1], json.loads(sys.argv[2])
items = pd.Index(pd.read_parquet(f"{folder}/items.parquet")["item_id"])
index = faiss.read_index(f"{folder}/index.faiss")
tower = onnxruntime.InferenceSession(f"{folder}/user_tower.onnx")
lists = []
for batch in [histories[:1], histories[1:]]:
    width = max(map(len, batch))
    padded = [[-1] * (width - len(each)) + list(items.get_indexer(each)) for each in batch]
    inputs = {"clicks": np.array(padded)}
    if len(tower.get_inputs()) == 2:
        profiles = pd.read_parquet(f"{folder}/profiles.parquet").set_index("user_id")["vector"]
        inputs["profile"] = np.stack([profiles[2]] * len(batch))
    for history, interests in zip(batch, tower.run(None, inputs)[0]):
        scores, rows = index.search(interests, 10 + len(history))
        ranked = pd.unique(items[rows.ravel()[np.argsort(-scores.ravel(), kind="stable")]])
        lists.append([int(item) for item in ranked if item not in history][:10])
print(json.dumps(lists))
"""


@pytest.mark.parametrize(
    "settings",
    [{"encoder_layers": 0}, {"preset": "paper", "options": {"user_features": None}}],
    ids=["default", "paper"],
)
def test_onnxruntime_and_faiss_alone_give_the_librarys_lists(
    settings, fit_small, small, cli, python, tmp_path
):
    model = fit_small(**settings)
    histories = [[7], [3, 50], list(range(1, 200, 5)), [9, 8, 100, 101, 30]]
    model.save(tmp_path / "model")
    assert cli("export", "--model", tmp_path / "model", "--out", tmp_path / "out")[0] == 0
    profile = None if "options" in settings else small.users[1:2]
    expected = [
        model.recommend(history=history, user_features=profile, when="vectors")["item_id"].tolist()
        for history in histories
    ]
    assert json.loads(python(WITHOUT_TORCH, tmp_path / "out", json.dumps(histories))) == expected


def test_the_exported_tower_takes_kinds_and_profiles_behind_an_encoder(fit_small, small, tmp_path):
    events = small.events.assign(event=np.where(small.events["item_id"] % 3, "view", "purchase"))
    model = fit_small(events, encoder_layers=1, window=40)
    export(model.engine, tmp_path)
    items = pd.Index(pd.read_parquet(tmp_path / "items.parquet")["item_id"])
    kinds = [None, *json.loads((tmp_path / "kinds.json").read_text())]
    profiles = pd.read_parquet(tmp_path / "profiles.parquet").set_index("user_id")["vector"]
    tower = onnxruntime.InferenceSession(tmp_path / "user_tower.onnx")
    rng = np.random.default_rng(0)

    clicks = np.full((4, 50), -1)
    expected = []
    for user, length in enumerate([50, 7, 1, 0], 1):
        rows = rng.choice(len(items), length, replace=False)
        codes = rng.integers(3, size=length)
        clicks[user - 1, 50 - length :] = rows + codes * len(items)
        history = pd.DataFrame(
            {"user_id": user, "item_id": items[rows], "event": [kinds[code] for code in codes]}
        )
        who = (
            {"history": history}
            if length
            else {"history": [], "user_features": small.users[user - 1 : user]}
        )
        active = model.user_vectors(**who).set_index("interest")["vector"]
        expected.append([active.get(interest, active[0]) for interest in range(4)])
    (found,) = tower.run(None, {"clicks": clicks, "profile": np.stack(profiles[[1, 2, 3, 4]])})
    np.testing.assert_allclose(found, expected, atol=2e-3)


def test_an_export_does_not_go_into_a_foreign_folder(cli, saved):
    status, _, err = cli("export", "--model", saved, "--out", saved)
    assert status == 2
    assert "other files" in err
