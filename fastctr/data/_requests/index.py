"""Several vocabularies in one table, in which NumPy looks up many tokens at once.

A dict waits for memory several times a token, so with millions of tokens it is ten times slower than with
few. Here each token takes two reads, and those of different tokens overlap.
"""

import numpy as np

_HALF = np.uint64(32)
_PADDING = np.array([2**64 - 2 ** (8 * length) for length in range(9)], np.uint64)  # UTF-8 has no byte 255


def words_of(content: bytes, starts: np.ndarray, lengths: np.ndarray, count: int) -> list[np.ndarray]:
    """The texts at those bytes, padded or cut to `count` integers of 8 bytes."""
    from_each_byte = np.ndarray(len(content) + 8 * count - 7, "<u8", content + bytes(8 * count), strides=(1,))
    return [
        from_each_byte[8 * n :][starts] | _PADDING.take(lengths - 8 * n if n else lengths, mode="clip")
        for n in range(count)
    ]


class Index:
    """The ids of keys, each of which is a few `words` and the number of the feature that owns it.

    It is a perfect hash: a key's hash picks a multiplier, and the hash times that picks its slot. A slot
    holds the whole key, so a match is exact.
    """

    def __init__(self, words: list[np.ndarray], owners: np.ndarray, ids: np.ndarray) -> None:
        self._size = np.uint64(2 * len(ids) + 1)
        self._multipliers = np.zeros(self._size, np.uint64)
        self._slots = np.zeros((int(self._size), len(words) + 1), np.uint64)
        random = np.random.default_rng(0)
        for _ in range(3):  # two keys may have one hash, though hardly ever
            self._mixer = _odd(random)
            if (slots := self._placed(self._hashed(words, owners), random)) is not None:
                owner_and_id = owners.astype(np.uint64) << _HALF | ids.astype(np.uint64)
                self._slots[slots] = np.column_stack([*words, owner_and_id])
                return
        raise ValueError("the encoder is damaged: a vocabulary holds a token twice")

    def ids(self, words: list[np.ndarray], owners: np.ndarray) -> np.ndarray:
        """With 0 for a key that is not there. The arguments are broadcast."""
        hashes = self._hashed(words, owners)
        hashes *= self._multipliers.take(self._slot(hashes))
        slots = self._slots.take(self._slot(hashes), axis=0)
        ids = slots[..., -1] ^ owners.view(np.uint64) << _HALF
        found = ids < 2**32  # if the owner is the same
        for n, word in enumerate(words):
            found &= slots[..., n] == word
        return ids.astype(np.int32) * found

    def _hashed(self, words: list[np.ndarray], owners: np.ndarray) -> np.ndarray:
        hashes = owners.view(np.uint64) * self._mixer
        for word in words:
            hashes = hashes ^ word
            hashes *= self._mixer
            hashes ^= hashes >> _HALF
        return hashes

    def _slot(self, hashes: np.ndarray) -> np.ndarray:
        """By their high halves."""
        slots = hashes >> _HALF
        slots *= self._size
        slots >>= _HALF
        return slots.view(np.int64)

    def _placed(self, hashes: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
        """Each key's slot. The keys that share a multiplier try one after another, until all find room."""
        chosen, keys, groups = np.empty(len(hashes), np.int64), np.arange(len(hashes)), self._slot(hashes)
        claims, (taken, blocked) = np.zeros(self._size, np.int32), np.zeros((2, int(self._size)), bool)
        for _ in range(20_000):
            multiplier = _odd(random)
            slots = self._slot(hashes[keys] * multiplier)
            claims[slots], blocked[groups] = keys, False
            blocked[groups[taken[slots] | (claims[slots] != keys)]] = True
            fits = ~blocked[groups]
            chosen[keys], taken[slots[fits]], self._multipliers[groups[fits]] = slots, True, multiplier
            keys, groups = keys[~fits], groups[~fits]
            if not len(keys):
                return chosen
        return None


def _odd(random: np.random.Generator) -> np.uint64:
    return np.uint64(random.bit_generator.random_raw() | 1)
