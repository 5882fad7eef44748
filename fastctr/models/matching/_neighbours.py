"""NNCF's three kinds of neighbour list.

`nodes` and `partners` are the two ends of each distinct interaction: users and items for the lists of the
users, and the other way round for those of the items. A list holds partners.
"""

import torch
from torch import Tensor

from ._sampling import PADDING, Groups, below

_BLOCK = 1 << 22  # similarities held at a time


def direct(
    nodes: Tensor, partners: Tensor, count: int, size: int, generator: torch.Generator | None
) -> Tensor:
    """Each node's own partners, drawn with replacement."""
    return Groups(nodes, partners, count).sample(torch.arange(count), size, True, generator)


def nearest(
    nodes: Tensor, partners: Tensor, shape: tuple[int, int], size: int, generator: torch.Generator | None
) -> Tensor:
    """Each node's own partners, topped up with the partners most like one of them, by cosine."""
    num_nodes, num_partners = shape
    own = Groups(nodes, partners, num_nodes)
    lists = own.sample(torch.arange(num_nodes), size, False, generator)
    short = ((own.sizes > 0) & (own.sizes < size)).nonzero()[:, 0]
    matrix = torch.sparse_coo_tensor(
        torch.stack([partners, nodes]), torch.ones(len(nodes)), shape[::-1], check_invariants=False
    ).coalesce()
    norms = partners.bincount(minlength=num_partners).clamp(min=1).sqrt()
    for rows in short.split(max(1, _BLOCK // max(shape))):
        held = lists[rows]
        anchors = matrix.index_select(0, held[:, 0]).to_dense()  # the lists are in random order
        similarity = (matrix @ anchors.T).T / norms  # the anchor's own norm would not change the order
        similarity.scatter_(1, torch.where(held == PADDING, held[:, :1], held), 0)
        values, similar = similarity.topk(min(size, num_partners))
        both = torch.cat([held, similar.masked_fill(values == 0, PADDING)], 1)
        lists[rows] = both.gather(1, (both == PADDING).argsort(dim=1, stable=True)[:, :size])
    return lists


def community(
    users: Tensor, items: Tensor, shape: tuple[int, int], size: int, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """For each user the items of its Louvain community, and for each item the users of its own."""
    # It comes with torch, but is slow to import and needed nowhere else.
    import networkx  # type: ignore[import-untyped]

    num_users, num_items = shape
    graph = networkx.empty_graph(num_users + num_items)
    graph.add_edges_from(zip(users.tolist(), (items + num_users).tolist(), strict=True))
    found = networkx.community.louvain_communities(graph, seed=int(below(torch.tensor(1 << 32), generator)))
    labels = torch.empty(num_users + num_items, dtype=torch.int64)
    for label, members in enumerate(found):
        labels[list(members)] = label
    of_user, of_item = labels[:num_users], labels[num_users:]
    return (
        Groups(of_item, torch.arange(num_items), len(found)).sample(of_user, size, False, generator),
        Groups(of_user, torch.arange(num_users), len(found)).sample(of_item, size, False, generator),
    )
