"""One model with its optimiser: the training step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._classes import is_built_in
from .._pcrec.layers import tensors_of, weights_of
from .config import Training
from .lazy_adam import LazyAdam
from .row_adagrad import RowAdagrad
from .runtime import World
from .task import Samples, Task

# Where Adagrad's sums start, for the gradients of a batch's summed loss. It keeps an id's first steps small,
# so that a rare one is not learned by heart.
_ACCUMULATOR = 10.0
_TABLES = nn.Embedding | nn.EmbeddingBag


class _Objective(nn.Module):
    """The task's loss as a `forward`, which is what DistributedDataParallel watches."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, batch: Samples) -> Tensor:
        return self.task.loss(self.model, batch)


class Learner:
    def __init__(self, task: Task, model: Any, settings: Training, rate: float, world: World) -> None:
        self.task, self.model, self._settings = task, model.to(task.device), settings
        self._parameters = list(model.parameters())
        self._tables = _tables_of(model)
        tensors, tables = tensors_of(model), set(self._tables)
        self._weights = [tensors[name] for name in weights_of(model, tensors) if tensors[name] not in tables]
        sparse = any(isinstance(m, _TABLES) and m.sparse for m in model.modules())
        # Only the steps that change a sparse gradient need each row just once: the optimisers do not.
        changed = settings.l1 or settings.l2 or settings.clip_norm or settings.precision == "float16"
        self._coalesced = self._tables if sparse and changed else []
        if settings.table_learning_rate is None or not tables:
            self._optimizers = [_optimizer(settings.optimizer, self._parameters, rate, sparse)]
        else:
            others = [parameter for parameter in self._parameters if parameter not in tables]
            table_rate = settings.table_learning_rate * rate / settings.learning_rate
            batch_size = settings.batch_size or default_batch_size(task.num_samples)
            self._optimizers = [_optimizer(settings.optimizer, others, rate, False)] if others else []
            self._optimizers.append(RowAdagrad(self._tables, table_rate, _ACCUMULATOR / batch_size**2))
        self._dtype = getattr(torch, settings.precision)
        self._scaler = torch.amp.GradScaler(task.device.type, enabled=self._dtype == torch.float16)
        self._objective: nn.Module = _Objective(task, model)
        if world.size > 1:
            may_skip_weights = not is_built_in(type(model))
            self._objective = DistributedDataParallel(
                self._objective, find_unused_parameters=may_skip_weights
            )
            self._objective.broadcast_buffers = False  # only rank 0 validates and saves

    @property
    def rate(self) -> float:
        return self._optimizers[0].param_groups[0]["lr"]

    def scale_rate(self, factor: float) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] *= factor

    def step(self, batch: Samples, weight: float) -> Tensor:
        """Learn from `weight` times the batch's mean loss, which is returned, without the penalties."""
        settings = self._settings
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        if self._dtype == torch.float32:
            loss = self._objective(batch)
        else:
            with torch.autocast(self.task.device.type, self._dtype):
                loss = self._objective(batch).float()
        if weight != 1:
            loss = loss * weight
        self._scaler.scale(loss).backward()
        with torch.no_grad():
            for table in self._coalesced:
                if table.grad is not None and table.grad.is_sparse:
                    table.grad = table.grad.coalesce()
            for optimizer in self._optimizers:
                self._scaler.unscale_(optimizer)
            penalise(self._tables, settings.l1, settings.l2)
            penalise(self._weights, settings.network_l1, settings.network_l2)
            if settings.clip_norm is not None:
                clip(self._parameters, settings.clip_norm)
        for optimizer in self._optimizers:
            self._scaler.step(optimizer)
        self._scaler.update()
        self.task.after_step(self.model)
        return loss.detach() if weight else loss.new_zeros(())  # the mean of no samples is NaN

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        optimizers = {f"optimizer {n}": optimizer for n, optimizer in enumerate(self._optimizers)}
        return {"model": self.model, "scaler": self._scaler, **optimizers}


def default_batch_size(samples: int) -> int:
    """The greatest power of two from 256 to 4096 that leaves an epoch 256 steps."""
    return next((size for size in (4096, 2048, 1024, 512) if samples >= 256 * size), 256)


def _tables_of(model: Any) -> list[Tensor]:
    if hasattr(model, "embedding_parameters"):
        return list(dict.fromkeys(model.embedding_parameters()))
    return list(dict.fromkeys(each.weight for each in model.modules() if isinstance(each, _TABLES)))


def _optimizer(name: str, parameters: list[Tensor], rate: float, sparse: bool) -> torch.optim.Optimizer:
    if name == "sgd":
        return torch.optim.SGD(parameters, rate)
    if name == "adagrad":
        return torch.optim.Adagrad(parameters, rate)
    if sparse:
        return LazyAdam(parameters, rate)
    return torch.optim.Adam(parameters, rate, fused=True)


def penalise(parameters: Sequence[Tensor], l1: float, l2: float) -> None:
    """Adds the gradient of l1 |W| + l2 / 2 W^2. A sparse one, coalesced, gets it in its own rows alone."""
    if not (l1 or l2):
        return
    for weight in parameters:
        if (gradient := weight.grad) is None:
            continue
        if gradient.is_sparse:
            gradient, weight = gradient.values(), weight.index_select(0, gradient.indices()[0])
        if l2:
            gradient.add_(weight, alpha=l2)
        if l1:
            gradient.add_(weight.sign(), alpha=l1)


def clip(parameters: Sequence[Tensor], limit: float) -> None:
    """`clip_grad_norm_`, for coalesced sparse gradients too."""
    gradients = [p.grad.values() if p.grad.is_sparse else p.grad for p in parameters if p.grad is not None]
    factor = (limit / (nn.utils.get_total_norm(gradients) + 1e-6)).clamp_(max=1)
    for gradient in gradients:
        gradient.mul_(factor)
