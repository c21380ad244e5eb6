"""Real training processes: killed, interrupted, and run side by side."""

import json
import os
import signal
import socket
import time
from contextlib import ExitStack

import psutil
import pytest
import torch

from mindrec import Recommender, demo_data
from mindrec.evaluation import report
from mindrec.models.baselines import tuning
from tests.forked import Forked

SETTINGS = [
    "--data",
    "log.csv",
    "--dim",
    "16",
    "--window",
    "12",
    "--epochs",
    "5",
    "--batch-size",
    "256",
    "--device",
    "cpu",
    "--json",
]
TORCHRUN = [
    "torch.distributed.run",
    "--local-addr",
    "127.0.0.1",
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
]


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    demo_data(users=400, items_per_topic=20).events.to_csv("log.csv", index=False)
    monkeypatch.setenv(
        "GLOO_SOCKET_IFNAME", next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    )
    # The runs in this process are compared by their networks, which need no charts or tuning.
    monkeypatch.setattr(report, "render_report", lambda *_: "")
    monkeypatch.setattr(tuning, "MIN_USERS", 10**6)
    with ExitStack() as running:
        yield lambda *command: running.enter_context(Forked(*command))


def wait_for_checkpoint(out, process):
    deadline = time.monotonic() + 120
    while not (out / "checkpoint.pt").exists():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_killed_then_interrupted_run_resumes_to_the_same_model(start, cli, tmp_path):
    out = tmp_path / "broken"
    process = start("mindrec.train", *SETTINGS, "--out", out)
    wait_for_checkpoint(out, process)
    process.kill()
    process = start("mindrec.train", *SETTINGS, "--out", out, "--resume")
    next(line for line in process.stderr if line.startswith("epoch"))
    os.kill(process.pid, signal.SIGINT)
    assert process.wait() == 130
    assert "the same command continues" in process.stderr.read()
    assert len(Recommender.load(out).recommend([1])) == 10
    assert "resuming" in cli("train", *SETTINGS, "--out", out)[2]
    cli("train", *SETTINGS, "--out", tmp_path / "whole")
    states = (
        Recommender.load(folder).engine.trained.network.state_dict()
        for folder in (out, tmp_path / "whole")
    )
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert not (out / "checkpoint.pt").exists()


def test_two_machines_survive_a_kill_and_match_one(start, cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = f"127.0.0.1:{listener.getsockname()[1]}"
    out = tmp_path / "two"
    launcher = [*TORCHRUN, endpoint, "--nnodes", "2", "--max-restarts", "3"]
    agents = [start(*launcher, "-m", "mindrec.train", *SETTINGS, "--out", out) for _ in range(2)]
    wait_for_checkpoint(out, agents[0])
    psutil.Process(agents[1].pid).children()[-1].kill()
    statuses = [agent.wait() for agent in agents]
    printed = "".join(agent.stdout.read() for agent in agents)
    log = "".join(agent.stderr.read() for agent in agents)
    assert statuses == [0, 0], log
    assert "resuming at step" in log
    assert log.count("epoch 5: loss") == 1
    two = json.loads(printed)
    one = json.loads(cli("train", *SETTINGS, "--out", tmp_path / "one")[1])
    assert two["metrics"]["mind"]["ndcg@50"] == pytest.approx(
        one["metrics"]["mind"]["ndcg@50"], rel=0.1
    )


SIDE_BY_SIDE = """
import sys, torch, mindrec
from mindrec.config import defaults
from mindrec.training import distributed, optimizer

optimizer.SPARSE_FROM_ROWS = 1
defaults.MIN_SHORTCUT_EVENTS = 1
data = mindrec.demo_data(users=150)
with distributed.joined_group(torch.device("cpu")) as workers:
    table, bias = torch.nn.Embedding(5, 1, sparse=True), torch.ones(1, requires_grad=True)
    (table(torch.tensor([[0, 1, 1, 3], [1]][workers.rank])) + bias).sum().backward()
    workers.average_gradients([table.weight, bias])
    assert table.weight.grad.to_dense().flatten().tolist() == [0.5, 1.5, 0, 0.5, 0]
    assert bias.grad.item() == 2.5

    model = mindrec.Recommender(mindrec.Config(dim=8, time_budget=3), device="cpu")
    model.fit(data.events[:-50], None, data.items).update(data.events[-50:])
    model.save(f"{sys.argv[1]}/{workers.rank}")
"""


def test_two_workers_exchange_rows_and_keep_the_same_weights(start, tmp_path):
    script = tmp_path / "side_by_side.py"
    script.write_text(SIDE_BY_SIDE)
    agent = start(*TORCHRUN, "127.0.0.1:0", "--nproc-per-node", 2, script, tmp_path)
    assert agent.wait() == 0, agent.stderr.read()
    first, second = (Recommender.load(tmp_path / rank).engine.table for rank in "01")
    assert first.equal(second)
