"""Random draws for a whole batch of rows at once, each from a population of its own size."""

import torch
from torch import Tensor

PADDING = -1


def below(bound: Tensor, generator: torch.Generator | None) -> Tensor:
    """A uniform integer in [0, bound) for each entry, or 0 where the bound is not positive."""
    device = bound.device if generator is None else generator.device
    wide = torch.randint(1 << 62, bound.shape, generator=generator, device=device)
    return wide.to(bound.device) % bound.clamp(min=1)


def with_replacement(population: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """[B] sizes -> [B,count] positions in each population; padding for an empty one."""
    bound = population[:, None].expand(-1, count)
    return below(bound, generator).masked_fill(bound == 0, PADDING)


def without_replacement(population: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """[B] sizes -> [B,count] distinct positions in random order, then padding if the population runs out.

    Floyd's algorithm, whose cost does not depend on the size of the population.
    """
    chosen = population.new_empty(len(population), count)
    for step in range(count):
        last = population - count + step
        drawn = below(last + 1, generator)
        taken = (chosen[:, :step] == drawn[:, None]).any(1)
        chosen[:, step] = torch.where(taken, last, drawn).masked_fill(last < 0, PADDING)
    order = below(torch.full_like(chosen, 1 << 62), generator).masked_fill(chosen == PADDING, 1 << 62)
    return chosen.gather(1, order.argsort(1))


class Groups:
    """The members of each of `count` groups, from one (group, member) pair an entry."""

    def __init__(self, groups: Tensor, members: Tensor, count: int) -> None:
        self.sizes = groups.bincount(minlength=count)
        self._starts = self.sizes.cumsum(0) - self.sizes
        self._members = torch.cat([members[groups.argsort(stable=True)], members.new_full((1,), PADDING)])

    def sample(self, groups: Tensor, count: int, replace: bool, generator: torch.Generator | None) -> Tensor:
        """[B] groups -> [B,count] of their members, padded at the end."""
        positions = (with_replacement if replace else without_replacement)(
            self.sizes[groups], count, generator
        )
        return self._members[(self._starts[groups, None] + positions).masked_fill(positions == PADDING, -1)]
