"""The commonest kinds, categorical and integer, for all their columns at once."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow import TEXT, Texts, as_numpy, matching, text, utf8
from .._kinds import Categorical, Feature, Integer
from .._kinds.tokens import Tokens
from .index import Index, words_of
from .stacks import NumberStack, Stack, TextStack

_WORD_COUNTS = (1, 2, 5)  # of 8 bytes. A feature is in the first index that its longest token fits.
_EMPTY = 10**16  # the key of the token "" among those of whole numbers


class Together:
    """Their tokens are indexed by their bytes, and those of whole numbers by their values too.

    Attributes:
        features, others: by their numbers, those that it takes, and those that are left to their `encode`
    """

    def __init__(self, features: Sequence[Feature], first_slots: np.ndarray) -> None:
        self.features: dict[int, Tokens] = {}
        self._first_slots = first_slots
        self._missing = next((each.missing for each in features if type(each) is Integer), [])
        self._word_counts = np.zeros(len(features) + 1, int)  # the last is that of -1, for no feature
        vocabularies = {}
        for n, feature in enumerate(features):
            is_categorical = type(feature) is Categorical and not feature.buckets
            is_integer = type(feature) is Integer and feature.missing == self._missing
            if isinstance(feature, Tokens) and (is_categorical or is_integer):
                tokens = feature.known()
                longest = pc.max(pc.binary_length(tokens)).as_py() or 0
                if counts := [count for count in _WORD_COUNTS if 8 * count >= longest]:
                    self.features[n], vocabularies[n], self._word_counts[n] = feature, tokens, counts[0]
        self.others = {n: feature for n, feature in enumerate(features) if n not in self.features}
        self._integers = {n: each for n, each in self.features.items() if isinstance(each, Integer)}
        self._own_slots = first_slots[list(self.features)]
        used = [count for count in _WORD_COUNTS if count in self._word_counts]
        self._by_bytes = {count: self._index_of_bytes(vocabularies, count) for count in used}
        self._by_value = self._index_of_values(vocabularies)

    def fill(self, ids: np.ndarray, stacks: Sequence[Stack]) -> dict[int, Mapping[str, int]]:
        """Writes their slots of `ids`, which is [slots, rows]. Gives `Block.unknown` by feature."""
        for stack in stacks:
            features = stack.header.features[stack.positions]
            gaps = self._fill_buckets(ids, stack, features)
            if isinstance(stack, NumberStack):
                self._fill_by_value(ids, stack, features, gaps)
            elif isinstance(stack, TextStack):
                self._fill_by_bytes(ids, stack, features, gaps)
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

    def _fill_by_value(
        self, ids: np.ndarray, stack: NumberStack, features: np.ndarray, gaps: np.ndarray
    ) -> None:
        if (columns := _chosen(features >= 0)) is not None:
            x = np.where(gaps, np.nan, stack.x) if self._missing else stack.x
            values = np.fmin(x[columns], _EMPTY).astype(np.int64).view(np.uint64)  # fmin passes over NaN
            ids[self._first_slots[features[columns]]] = self._by_value.ids([values], features[columns, None])

    def _fill_by_bytes(
        self, ids: np.ndarray, stack: TextStack, features: np.ndarray, gaps: np.ndarray
    ) -> None:
        content, starts, lengths = stack.spans()
        lengths[gaps] = 0
        for count, index in self._by_bytes.items():
            if (columns := _chosen(self._word_counts[features] == count)) is not None:
                found = index.ids(
                    words_of(content, starts[columns], lengths[columns], count), features[columns, None]
                )
                ids[self._first_slots[features[columns]]] = found * (lengths[columns] <= 8 * count)

    def _index_of_bytes(self, vocabularies: Mapping[int, Texts], count: int) -> Index:
        fitting = {n: tokens for n, tokens in vocabularies.items() if self._word_counts[n] == count}
        tokens, owners, ids = self._entries(fitting)
        content, bounds = utf8(tokens)
        return Index(words_of(content, bounds[:-1], np.diff(bounds), count), owners, ids)

    def _index_of_values(self, vocabularies: Mapping[int, Texts]) -> Index:
        tokens, owners, ids = self._entries(vocabularies)
        whole = matching(tokens, r"0|-?[1-9]\d{0,15}|")
        digits = tokens.filter(whole)
        values = pc.if_else(pc.equal(digits, text("")), text(str(_EMPTY)), digits).cast(pa.int64())
        return Index([as_numpy(values).view(np.uint64)], owners[whole], ids[whole])

    def _entries(self, vocabularies: Mapping[int, Texts]) -> tuple[Texts, np.ndarray, np.ndarray]:
        """All their tokens, and the feature and the id of each."""
        ids = [self.features[n].ids_at(np.arange(1, len(each) + 1)) for n, each in vocabularies.items()]
        owners = np.array(list(vocabularies), np.int64).repeat(list(map(len, ids)))
        tokens = pa.concat_arrays([pa.array([], TEXT), *vocabularies.values()])
        return tokens, owners, np.concatenate([np.zeros(0, np.int64), *ids])


def _chosen(wanted: np.ndarray) -> np.ndarray | slice | None:
    """A slice if all are, which copies nothing, and None if none is."""
    (places,) = wanted.nonzero()
    return slice(None) if len(places) == len(wanted) else places if len(places) else None
