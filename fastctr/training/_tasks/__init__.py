"""A folder for each family of models: its data, its loss and its metrics."""

from ...models.matching._base import MatchingModel
from .._engine.task import Task
from .ctr.task import CTRTask
from .matching.task import MatchingTask


def task_class(model: type) -> type[Task]:
    return MatchingTask if issubclass(model, MatchingModel) else CTRTask
