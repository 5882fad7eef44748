"""A peer that draws on every global generator. As a script, one rank of a parallel run."""

import random
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from torch import distributed as dist
from torch import nn

from fastctr.training import ParallelPeers

OPTIONS = [{"alpha": 5.0}, {"criterion": "l1"}, {"method": "parameter"}]
X = torch.randn(48, 5, generator=torch.Generator().manual_seed(0))
Y = X[:, :1] * X[:, 1:2]


def build(peer):
    model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
    # Momentum by hand: `torch.optim` would import the compiler, which takes each rank seconds.
    rate, velocities = 0.02 / (1 + peer), [torch.zeros_like(p) for p in model.parameters()]

    def train(epoch):
        order = torch.randperm(len(X))
        for batch in order.split(16 - 4 * peer):
            noise = 0.01 * (random.random() + np.random.rand())
            model.zero_grad()
            (model(X[batch] + noise) - Y[batch]).square().mean().backward()
            for parameter, velocity in zip(model.parameters(), velocities, strict=True):
                parameter.detach().sub_(velocity.mul_(0.9).add_(parameter.grad), alpha=rate)
        return order.tolist()

    return model, train


def run(driver, options):
    peers = driver(build, seed=3, **options)
    return [peers.train_epoch(epoch) for epoch in range(3)], peers.model.state_dict()


def error_of(function):
    try:
        function()
    except ValueError as error:
        return str(error)


def main(rank, folder):
    torch.set_num_threads(1)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    alone = [dist.new_group([0]), dist.new_group([1])][rank]
    outcome = {
        "runs": [run(ParallelPeers, options) for options in OPTIONS],
        "one rank": error_of(lambda: ParallelPeers(build, group=alone)),
        "two seeds": error_of(lambda: ParallelPeers(build, seed=rank).train_epoch(0)),
    }
    torch.save(outcome, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
