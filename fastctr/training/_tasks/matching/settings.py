"""The [matching] table."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from ...._validation import Count, NotNegative, Positive, check_fields
from ..._engine.config import Config, section


@dataclass(frozen=True)
class Matching:
    k: Annotated[
        Count | Annotated[list[Count], Field(min_length=1)],
        Field(description="at least 1, or a list of such"),
    ] = 10
    sample: int | Literal["all"] = 99
    negatives: Count | None = None
    sample_l2: NotNegative = 0.0
    time_format: str | None = None
    rating: str | None = None
    min_rating: float | None = None
    neighbours: Count = 20
    neighbour_method: Literal["direct", "knn", "community"] = "direct"
    pretrain_learning_rate: Positive = 5e-3

    def __post_init__(self) -> None:
        check_fields(self, "[matching] ")
        if self.sample != "all" and self.sample < max(self.cutoffs):
            raise ValueError(f'[matching] sample must be "all", or k or more, got {self.sample!r}')
        if (self.rating is None) != (self.min_rating is None):
            raise ValueError("[matching] rating and min_rating go together: give both, or neither")

    @property
    def cutoffs(self) -> list[int]:
        return [self.k] if isinstance(self.k, int) else list(self.k)

    @classmethod
    def of(cls, config: Config) -> "Matching":
        return section(cls, config.matching, "matching")
