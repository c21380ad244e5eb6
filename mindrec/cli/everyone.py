"""Answering a question for all users: in one process, or shared out among torchrun's workers."""

import argparse
import io
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import torch

from mindrec.cli.arguments import load_model
from mindrec.cli.output import emit
from mindrec.cli.parts import require_replaceable, write_parts
from mindrec.cli.requests import blocks_of, request_of, with_progress
from mindrec.engine import Engine
from mindrec.models.request import EncodedRequest, Request
from mindrec.system import choose_device
from mindrec.training.distributed import Workers, joined_group, launched, take_own_gpu

# A score's last digits depend on who is scored with it. So the users are cut into the same blocks
# however many workers there are, and into at least this many, so that all have work.
MIN_BLOCKS = 16

Answer = Callable[[Engine, EncodedRequest], pd.DataFrame]


def answer_everyone(args: argparse.Namespace, answer: Answer) -> None:
    """Write the answers for `--all`. Under torchrun, each worker writes a part of one data set."""

    def frames(engine: Engine, blocks: list[Request]) -> Iterator[pd.DataFrame]:
        return (answer(engine, block.encode(engine)) for block in with_progress(blocks))

    if launched().size == 1:
        model = load_model(args)
        blocks = blocks_of(request_of(args, model.engine), MIN_BLOCKS)
        emit(args, model, frames(model.engine, blocks))
        return
    require_replaceable(args.out)
    take_own_gpu(choose_device(args.device))
    with joined_group(torch.device("cpu")) as workers:
        engine = _leaders_engine(args, workers)
        blocks = blocks_of(request_of(args, engine), MIN_BLOCKS)
        own = np.array_split(np.arange(len(blocks)), workers.size)[workers.rank]
        share = frames(engine, [blocks[number] for number in own])
        write_parts(share, args.out, workers, parts=min(workers.size, len(blocks)))


def _leaders_engine(args: argparse.Namespace, workers: Workers) -> Engine:
    """Load the model on rank 0, and give every worker a copy.

    If each loaded its own, a live event or an update in between would give them different users
    and lists.
    """
    if workers.rank:
        pickled = io.BytesIO(workers.from_leader(None))
        return torch.load(pickled, choose_device(args.device), weights_only=False)
    engine = load_model(args).engine
    pickled = io.BytesIO()
    torch.save(engine, pickled, pickle_protocol=5)
    workers.from_leader(pickled.getvalue())
    return engine
