"""The pre-training of the outer-product models."""

from collections.abc import Callable, Mapping
from typing import Any

from ._base import MatchingModel
from .gmf import GMF


class StartsFromFactorisation(MatchingModel):
    """Its embeddings can start as those of a matrix factorisation that was trained by BPR."""

    @classmethod
    def _pretraining(cls, options: Mapping[str, Any]) -> dict[str, Callable[[int, int], MatchingModel]]:
        tables = {key: options[key] for key in ("embed_dim", "init_std", "sparse")}

        def factorisation(num_users: int, num_items: int) -> GMF:
            model = GMF(num_users, num_items, objective="bpr", **tables)
            model.head.weight.requires_grad_(False).fill_(1)
            return model

        return {"MF": factorisation}

    def _start_from(self, trained: Mapping[str, Any]) -> None:
        self.user_embedding.load_state_dict(trained["MF"].user_embedding.state_dict())
        self.item_embedding.load_state_dict(trained["MF"].item_embedding.state_dict())
