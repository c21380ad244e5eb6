from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed

from mindrec import ConfigError, TrainingError
from mindrec.training.distributed import Workers, _claim_gpu, _name_of_attempt, take_own_gpu


@pytest.fixture
def as_rank(monkeypatch):
    def become(rank, size):
        for name, value in {
            "TORCHELASTIC_RUN_ID": "test",
            "RANK": rank,
            "WORLD_SIZE": size,
        }.items():
            monkeypatch.setenv(name, str(value))

    return become


def test_each_attempt_gets_one_new_name_whatever_dead_workers_left_behind():
    store = distributed.HashStore()
    names = []
    for only_survivor in (2, 0, 1):
        with pytest.raises(TrainingError, match="did not all arrive"):
            _name_of_attempt(store, Workers(only_survivor, 3), timedelta(seconds=0.01))
        with ThreadPoolExecutor(3) as pool:
            names += set(
                pool.map(
                    lambda rank: _name_of_attempt(store, Workers(rank, 3), timedelta(minutes=1)),
                    range(3),
                )
            )
    assert len(names) == len(set(names)) == 3


def test_each_worker_takes_its_own_gpu_or_the_one_that_it_names(as_rank, monkeypatch):
    taken = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    as_rank(1, 4)
    monkeypatch.setenv("LOCAL_RANK", "1")
    take_own_gpu(torch.device("cuda"))
    take_own_gpu(torch.device("cuda:0"))
    assert taken == [1, 0]
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ConfigError, match="more workers than its 2 GPUs"):
        take_own_gpu(torch.device("cuda"))


def test_two_workers_of_one_machine_may_not_name_the_same_gpu(monkeypatch):
    store = distributed.HashStore()
    for machine, device in [("0", "cuda:0"), ("1", "cuda:0"), ("1", "cuda:1"), ("1", "cuda")]:
        monkeypatch.setenv("GROUP_RANK", machine)
        _claim_gpu(torch.device(device), store)
    with pytest.raises(ConfigError, match='several workers were given the device "cuda:0"'):
        _claim_gpu(torch.device("cuda:0"), store)


def test_a_bad_time_out_is_named(as_rank, cli, monkeypatch):
    as_rank(1, 2)
    monkeypatch.setenv("MINDREC_WORKER_TIMEOUT", "10 min")
    status, _, err = cli("train", "--data", "not-read.csv", "--device", "cpu")
    assert status == 2
    assert "MINDREC_WORKER_TIMEOUT must be" in err
