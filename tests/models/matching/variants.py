"""The table of matching models, with the options that change their computation."""

from dataclasses import dataclass, field

import pytest
import torch

from fastctr import models

USERS, ITEMS = 6, 9


@dataclass(frozen=True)
class Variant:
    name: str
    options: dict = field(default_factory=dict)

    def __str__(self):
        return "-".join([self.name, *(f"{key}={value}" for key, value in self.options.items())])

    def build(self, num_users=USERS, num_items=ITEMS, neighbours=None, **options):
        """A small model as it starts."""
        arguments = [num_users, num_items]
        if self.name == "NNCF":
            arguments.append(neighbours or random_lists(num_users, num_items))
        return getattr(models, self.name)(*arguments, **SMALL[self.name] | self.options | options)

    def drawn(self, **options):
        """With no float at its starting value, and the ReLUs mostly open."""
        model = self.build(**options)
        for name, tensor in model.state_dict().items():
            if name.endswith(("bias", "running_var")):
                tensor.uniform_(0.3, 1)
            elif tensor.is_floating_point():
                tensor.normal_(std=0.5)
        return model

    def batch(self, size=7, negatives=3):
        """The arguments of `loss`."""
        batch = {
            "users": torch.randint(USERS, (size,)),
            "items": torch.randint(ITEMS, (size,)),
            "negatives": torch.randint(ITEMS, (size, negatives)),
        }
        return batch | ({"previous": torch.randint(ITEMS, (size,))} if self.name == "TransRec" else {})

    def pairs(self, size=7):
        """The arguments of `forward`."""
        return {name: ids for name, ids in self.batch(size).items() if name != "negatives"}


def random_lists(num_users, num_items):
    return torch.randint(-1, num_items, (num_users, 7)), torch.randint(-1, num_users, (num_items, 5))


SMALL = {
    "GMF": {"embed_dim": 4},
    "MLP": {"embed_dim": 4, "hidden": (8, 5)},
    "NeuMF": {"embed_dim": 4, "hidden": (8, 5)},
    "NNCF": {
        "embed_dim": 4,
        "neighbour_dim": 3,
        "channels": 2,
        "kernel_size": 3,
        "pool_size": 2,
        "hidden": (8, 5),
        "dropout": 0.0,
    },
    "ONCF": {"embed_dim": 4, "hidden": (8, 5)},
    "ConvNCF": {"embed_dim": 8, "channels": 4},
    "TransRec": {"embed_dim": 4},
    "LRML": {"embed_dim": 4, "memory_size": 3},
}
MODELS = [Variant(name) for name in SMALL]
VARIANTS = [
    *MODELS,
    Variant("GMF", {"objective": "bpr"}),
    Variant("MLP", {"batch_norm": True}),
    Variant("NeuMF", {"share_embeddings": True}),
    Variant("NNCF", {"hide_target": False, "objective": "bpr"}),
    Variant("ONCF", {"batch_norm": True}),
    Variant("TransRec", {"distance": "l1"}),
    Variant("TransRec", {"distance": "squared"}),
    Variant("LRML", {"share_relation": False, "margin": 1.5}),
]

each_model = pytest.mark.parametrize("variant", MODELS, ids=str)
each_variant = pytest.mark.parametrize("variant", VARIANTS, ids=str)
