"""Real training processes: killed, interrupted, and run side by side."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from mindrec import Recommender

SETTINGS = ["--data", "demo", "--dim", "16", "--epochs", "5", "--batch-size", "512", "--device", "cpu", "--json"]
TORCHRUN = [
    "torch.distributed.run",
    "--nproc-per-node",
    "2",
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
]


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for name in psutil.net_if_addrs() if name.startswith("lo")))
    processes = []

    def launch(out, *options, launcher=()):
        command = [
            sys.executable,
            *(["-m", *launcher] if launcher else []),
            "-m",
            "mindrec.train",
            *SETTINGS,
            "--out",
            out,
            *options,
        ]
        processes.append(
            psutil.Popen(
                command,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return processes[-1]

    yield launch
    for process in processes:
        if process.poll() is None:
            for each in [*process.children(recursive=True), process]:
                each.kill()


def wait_for_checkpoint(out, process):
    deadline = time.monotonic() + 120
    while not (out / "checkpoint.pt").exists():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_killed_then_interrupted_run_resumes_to_the_same_model(start, cli, tmp_path):
    out = tmp_path / "broken"
    wait_for_checkpoint(out, process := start(out))
    process.kill()
    process.wait()
    process = start(out, "--resume")
    next(line for line in process.stderr if line.startswith("epoch"))
    process.send_signal(signal.SIGINT)
    assert "--resume continues" in process.communicate()[1]
    assert process.returncode == 130
    assert len(Recommender.load(out).recommend([1])) == 10
    assert "resuming" in cli("train", *SETTINGS, "--out", out, "--resume")[2]
    cli("train", *SETTINGS, "--out", tmp_path / "whole")
    states = (Recommender.load(folder).engine.trained.network.state_dict() for folder in (out, tmp_path / "whole"))
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert not (out / "checkpoint.pt").exists()


def test_two_workers_survive_a_kill_and_match_one(start, cli, tmp_path):
    out = tmp_path / "two"
    wait_for_checkpoint(out, process := start(out, launcher=[*TORCHRUN, "--max-restarts", "1"]))
    process.children()[-1].kill()
    printed, log = process.communicate(timeout=200)
    assert process.returncode == 0, log
    assert log.count("resuming at step") == 1
    assert log.count("epoch 5: loss") == 1
    two, one = json.loads(printed), json.loads(cli("train", *SETTINGS, "--out", tmp_path / "one")[1])
    assert two["metrics"]["mind"]["ndcg@50"] == pytest.approx(one["metrics"]["mind"]["ndcg@50"], abs=0.015)


def test_two_workers_keep_the_same_weights_with_sparse_updates(start, tmp_path):
    script = tmp_path / "sparse.py"
    script.write_text(
        "import sys, torch, mindrec\n"
        "from mindrec.training import optimizer, workers\n"
        "optimizer.SPARSE_FROM_ROWS = 1\n"
        "data = mindrec.demo_data(users=150)\n"
        "with workers.joined_group(torch.device('cpu')) as group:\n"
        "    model = mindrec.Recommender(mindrec.Config(dim=8, time_budget=3), device='cpu')\n"
        "    model.fit(data.events, None, data.items)\n"
        "    model.save(f'{sys.argv[1]}/{group.rank}')\n"
    )
    subprocess.run([sys.executable, "-m", *TORCHRUN, script, tmp_path], check=True, timeout=200)
    first, second = (Recommender.load(tmp_path / rank).engine.table for rank in "01")
    assert first.equal(second)
