"""The step and the loop, on a task that lies in memory, against plain PyTorch."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastctr.models import FFM, FM, DeepFM
from fastctr.training._engine.config import Pcrec, Training
from fastctr.training._engine.learner import Learner
from fastctr.training._engine.loop import Loop
from fastctr.training._engine.report import Console
from fastctr.training._engine.runtime import World, flushing_denormals
from fastctr.training._engine.task import Samples


@dataclass(frozen=True)
class Labelled(Samples):
    ids: torch.Tensor
    labels: torch.Tensor


class Toy:
    """Ten samples with ids below 3. Its validation metrics follow a script."""

    losses, monitors, num_samples, loss_unit = ("log_loss",), ("auc", "log_loss"), 10, 1
    starts_trained = False

    def __init__(self, device, script=()):
        self.device, self.script, self.validated = device, list(script), []
        self.splits = ["valid"] if script else []
        self.ids, self.labels = torch.randint(3, (10, 2)), torch.randint(2, (10,)).float()

    def batches(self, batch_size, seed, rank, world_size):
        order = (
            torch.arange(10)
            if seed is None
            else torch.randperm(10, generator=torch.Generator().manual_seed(seed))
        )
        return (Labelled(self.ids[rows], self.labels[rows]) for rows in order.split(batch_size))

    def whole(self):
        return Labelled(self.ids.to(self.device), self.labels.to(self.device))

    def loss(self, model, batch):
        return functional.binary_cross_entropy_with_logits(model(batch.ids).float(), batch.labels)

    def after_step(self, model):
        pass

    def evaluate(self, model, split):
        assert not model.training
        self.validated.append(copy.deepcopy(model.state_dict()))
        return dict(zip(self.monitors, self.script[len(self.validated) - 1], strict=True))

    def score(self, model, batch):
        return torch.stack([model(batch.ids), batch.labels], 1)


def deepfm(**options):
    return DeepFM([5, 5], **{"embed_dim": 3, "hidden": [4], "dropout": 0.0, "init_std": 0.5} | options)


def loop(task, folder, build=deepfm, pcrec=None, **settings):
    return Loop(task, build, Training(**settings), pcrec, World(), Console(True), folder / "checkpoint")


def test_steps_equal_adam_on_the_penalised_loss_with_clipping(device):
    task, model = Toy(device), deepfm().to(device)
    plain = copy.deepcopy(model)
    settings = Training(l1=0.01, l2=0.1, network_l1=0.02, network_l2=0.3, clip_norm=0.05)
    learner, adam = Learner(task, model, settings, 0.01, World()), torch.optim.Adam(plain.parameters(), 0.01)
    for _ in range(3):
        loss = task.loss(plain, task.whole())
        torch.testing.assert_close(learner.step(task.whole(), 1), loss)
        loss = loss + sum(
            0.01 * w.abs().sum() + 0.05 * w.square().sum() for w in plain.embedding_parameters()
        )
        for w in (plain.mlp.layers[0].linear.weight, plain.head.weight):
            loss = loss + 0.02 * w.abs().sum() + 0.15 * w.square().sum()
        adam.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.05) > 0.05
        adam.step()
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("kind", [FM, FFM])
def test_a_sparse_step_penalises_and_clips_each_row_of_the_batch_once(kind, device):
    task, model = Toy(device), kind([5, 5], init_std=0.5, sparse=True).to(device)
    plain = kind([5, 5]).to(device)
    plain.load_state_dict(model.state_dict())
    settings = Training(optimizer="sgd", l1=0.01, l2=0.1, clip_norm=0.05)
    Learner(task, model, settings, 1.0, World()).step(task.whole(), 1)

    used = [w[(task.ids + torch.tensor([0, 5])).unique()] for w in plain.embedding_parameters()]
    (
        task.loss(plain, task.whole()) + sum(0.01 * w.abs().sum() + 0.05 * w.square().sum() for w in used)
    ).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
    torch.optim.SGD(plain.parameters(), 1.0).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.cpu_only
def test_a_sparse_step_never_passes_over_the_table():
    met = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
            if not op.is_view and any(not t.is_sparse and t.numel() >= 10_000 for t in tensors):
                met.add(op.overloadpacket.__name__)
            return result

    task, settings = Toy(torch.device("cpu")), Training(l1=0.01, l2=0.1, clip_norm=1)
    learner = Learner(task, FM([10_000, 5], sparse=True), settings, 0.01, World())
    learner.step(task.whole(), 1)  # makes the optimiser's state
    with Watch():
        learner.step(task.whole(), 1)
    assert met == {"embedding", "index_select", "lazy_adam_"}


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("sparse", [False, True])
def test_mixed_precision_gives_nearly_the_float32_gradients(precision, sparse, device):
    task, model, gradients = Toy(device), deepfm(sparse=sparse), []
    for each in ("float32", precision):
        learner = Learner(task, copy.deepcopy(model), Training(precision=each, l2=0.1), 0.01, World())
        learner.step(task.whole(), 1)
        gradients.append(torch.cat([p.grad.to_dense().flatten() for p in learner.model.parameters()]))
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.03 * gradients[0].norm()


def test_the_rate_is_cut_on_a_plateau_and_the_best_epoch_is_kept(tmp_path, device):
    task = Toy(device, [(auc, 1) for auc in (0.6, 0.5, 0.7, 0.7005, 0.65, 0.9)])
    run = loop(task, tmp_path, patience=2, plateau_factor=0.1, min_delta=0.001, learning_rate=1)
    torch.testing.assert_close(run.run().state_dict(), task.validated[2], rtol=0, atol=0)
    assert [epoch["learning_rate"] for epoch in run.progress.history] == pytest.approx([1, 1, 0.1, 0.1, 0.01])
    assert run.progress.best_epoch == 3


@pytest.mark.parametrize(("auc", "monitor"), [(None, None), (0.5, "log_loss")])
def test_log_loss_picks_the_epoch_if_asked_or_if_auc_is_undefined(auc, monitor, tmp_path, device):
    run = loop(Toy(device, [(auc, 0.5), (auc, 0.4), (auc, 0.6)]), tmp_path, epochs=3, monitor=monitor)
    run.run()
    assert (run.progress.monitor, run.progress.best_epoch) == ("log_loss", 2)


def test_several_validations_an_epoch_stop_within_one(tmp_path, device):
    task = Toy(device, [(auc, 1) for auc in (0.5, 0.6, 0.7, 0.6, 0.6)])
    run = loop(task, tmp_path, batch_size=3, validations=2, patience=2)
    torch.testing.assert_close(run.run().state_dict(), task.validated[2], rtol=0, atol=0)
    assert [record["epoch"] for record in run.progress.history] == [0.5, 1, 1.5, 2, 2.5]
    assert run.progress.best_epoch == 1.5


@pytest.mark.parametrize("sparse", [False, True])
def test_tables_take_adagrad_on_the_summed_loss_and_the_rest_adam(sparse, device):
    task, model, plain = Toy(device), deepfm(sparse=sparse).to(device), deepfm().to(device)
    plain.load_state_dict(model.state_dict())
    learner = Learner(task, model, Training(table_learning_rate=0.1, batch_size=10), 1e-3, World())
    tables = list(plain.embedding_parameters())
    adagrad = torch.optim.Adagrad(tables, 0.1, initial_accumulator_value=10)
    adam = torch.optim.Adam(set(plain.parameters()) - set(tables))
    for _ in range(3):
        learner.step(task.whole(), 1)
        plain.zero_grad()
        task.loss(plain, task.whole()).backward()
        for table in tables:
            table.grad *= 10
        adagrad.step()
        adam.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_with_no_validation_every_epoch_runs(tmp_path, device):
    run = loop(Toy(device), tmp_path, epochs=3, patience=1)
    run.run()
    assert run.progress.best_epoch == len(run.progress.history) == 3


def test_a_last_batch_of_one_trains_under_batch_norm(tmp_path, device):
    run = loop(Toy(device), tmp_path, lambda: deepfm(batch_norm=True), epochs=2, batch_size=9)
    assert all(tensor.isfinite().all() for tensor in run.run().state_dict().values())


def test_a_nan_loss_stops_the_run_and_says_where(tmp_path, device):
    task = Toy(device)
    task.labels[7] = torch.nan
    with pytest.raises(FloatingPointError, match="the loss is nan at epoch 1, batch 3 of 4"):
        loop(task, tmp_path, online=True, batch_size=3).run()


def test_the_online_pass_scores_each_batch_before_it_learns_from_it(tmp_path, device):
    task = Toy(device)
    run = loop(task, tmp_path, online=True, batch_size=4, optimizer="sgd", learning_rate=0.5)
    plain, expected = copy.deepcopy(run.model), []
    sgd = torch.optim.SGD(plain.parameters(), 0.5)
    for batch in map(Labelled, task.whole().ids.split(4), task.whole().labels.split(4)):
        expected.append(task.score(plain, batch).cpu())
        sgd.zero_grad()
        task.loss(plain, batch).backward()
        sgd.step()
    torch.testing.assert_close(run.run().state_dict(), plain.state_dict())
    torch.testing.assert_close(run.progress.scored, expected)


def test_pcrec_merges_two_different_peers_before_it_validates(tmp_path, device):
    task = Toy(device, [(0.5, 1)])
    run = loop(task, tmp_path, pcrec=Pcrec(only=["embedding"]), epochs=1)
    run.run()
    first, second = run.learners
    assert (first.rate, second.rate) == (1e-3, 5e-4)
    assert torch.equal(task.validated[0]["embedding.weight"], second.model.embedding.weight)
    assert not torch.equal(first.model.head.weight, second.model.head.weight)


def test_the_callers_random_stream_and_denormals_are_left_alone(tmp_path, device):
    task = Toy(device)
    state = torch.get_rng_state()
    loop(task, tmp_path, lambda: deepfm(dropout=0.5), epochs=1).run()
    assert torch.equal(torch.get_rng_state(), state)
    tiny = torch.tensor(torch.finfo(torch.float32).tiny)
    with flushing_denormals():
        assert tiny / 2 == 0
    assert tiny / 2 > 0
