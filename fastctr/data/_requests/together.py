"""The commonest kinds, categorical and integer, for all their columns at once."""

from collections.abc import Mapping, Sequence

import numpy as np

from ... import _C
from .._kinds import Categorical, Feature, Integer
from .._kinds.tokens import Tokens
from .stacks import NumberStack, Stack, TextStack


class Together:
    """
    Attributes:
        features, others: by their numbers, those that it takes, and those that are left to their `encode`
    """

    def __init__(self, features: Sequence[Feature], first_slots: np.ndarray) -> None:
        self.features: dict[int, Tokens] = {}
        self._first_slots = first_slots
        self._missing = next((each.missing for each in features if type(each) is Integer), [])
        for n, feature in enumerate(features):
            is_categorical = type(feature) is Categorical and not feature.buckets
            is_integer = type(feature) is Integer and feature.missing == self._missing
            if isinstance(feature, Tokens) and (is_categorical or is_integer):
                self.features[n] = feature
        self.others = {n: feature for n, feature in enumerate(features) if n not in self.features}
        self._integers = {n: each for n, each in self.features.items() if isinstance(each, Integer)}
        self._own_slots = first_slots[list(self.features)]

    def fill(self, ids: np.ndarray, stacks: Sequence[Stack]) -> dict[int, Mapping[str, int]]:
        """Writes their slots of `ids`, which is [slots, rows]. Gives `Block.unknown` by feature."""
        for stack in stacks:
            features = stack.header.features[stack.positions]
            (columns,) = (features >= 0).nonzero()
            if not len(columns):
                continue
            taken = slice(None) if len(columns) == len(features) else columns  # a slice copies nothing
            vocabularies = [self.features[n].index for n in features[taken].tolist()]
            gaps = self._fill_buckets(ids, stack, features)
            if isinstance(stack, NumberStack):
                x = np.where(gaps, np.nan, stack.x) if self._missing else stack.x
                found = _C.find_numbers(vocabularies, x[taken])
            else:
                assert isinstance(stack, TextStack)
                content, starts, ends = stack.spans()
                found = _C.find_texts(
                    vocabularies, content, starts[taken], np.where(gaps, starts, ends)[taken]
                )
            ids[self._first_slots[features[taken]]] = found
        counts = (ids[self._own_slots] == 0).sum(1).tolist()
        return {
            n: {each.name: count}
            for (n, each), count in zip(self.features.items(), counts, strict=True)
            if count
        }

    def _fill_buckets(self, ids: np.ndarray, stack: Stack, features: np.ndarray) -> np.ndarray:
        """Of the integers. Gives their missing cells, whose token is "", as [columns, size]."""
        gaps = np.zeros((len(features), stack.size), bool)
        if columns := [column for column, n in enumerate(features.tolist()) if n in self._integers]:
            x, gone = stack.numbers(self._missing)
            for column, n in zip(columns, features[columns].tolist(), strict=True):
                ids[self._first_slots.item(n) + 1] = self._integers[n].quantiles.ids(x[column])
            gaps[columns] = gone[columns]
        return gaps
