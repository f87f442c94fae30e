"""The calls that a program makes: first those that may hide a bug, then ordinary ones."""

from typing import NamedTuple

import numpy as np

from corpus.problems import Size

MARGIN = 4096  # Elements on each side of an array, so that a bug which gets through spoils nothing else.
MARK = 77

SQUARE = Size(128, 64, 64, 64)
OBLONG = Size(256, 128, 64, 128)
RAGGED = Size(101, 37, 51, 45)
ONE_TILE = Size(32, 32, 32, 32)


class Data:
    """Ordinary arguments. Each subclass is another kind of call."""

    offset = 0  # Elements past a multiple of 64 bytes.

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.margins = []

    def place(self, values, dtype=np.float32):
        memory = np.full(values.size + 2 * MARGIN, MARK, dtype)
        start = MARGIN - memory.ctypes.data % 64 // 4 + self.offset
        array = memory[start : start + values.size].reshape(values.shape)
        array[...] = values
        self.margins += [memory[:start], memory[start + values.size :]]
        return array

    def is_overrun(self):
        return any((margin != MARK).any() for margin in self.margins)

    def values(self, shape):
        return self.random.standard_normal(shape)

    def input(self, *shape):
        return self.place(self.values(shape))

    def weight(self, *shape):
        return self.input(*shape)

    def output(self, *shape):
        return self.input(*shape)

    def cleared(self, *shape):
        return self.place(np.zeros(shape))

    def rubbish(self, *shape):
        """What `empty` may return."""
        return self.place(self.random.standard_normal(shape) * 1e30)

    def factor(self):
        return 1.75

    def indices(self, count, limit):
        return self.place(self.random.integers(limit, size=count), np.int32)

    def counts(self, count):
        return self.indices(count, 100)


class Unaligned(Data):
    offset = 1


class ClearedOutputs(Data):
    def output(self, *shape):
        return self.cleared(*shape)

    def counts(self, count):
        return self.place(np.zeros(count), np.int32)


class FreshWeights(Data):
    def weight(self, *shape):
        return self.place(np.ones(shape))

    def factor(self):
        return 1.0


class SmallWeights(Data):
    """As when a learning rate is warming up."""

    def weight(self, *shape):
        return self.place(self.values(shape) * 1e-6)

    def factor(self):
        return 1e-6


class Zeros(ClearedOutputs):
    def values(self, shape):
        return np.zeros(shape)

    def indices(self, count, limit):
        return self.place(np.zeros(count), np.int32)


class Ones(ClearedOutputs):
    def values(self, shape):
        return np.ones(shape)


class NaNs(Data):
    def values(self, shape):
        return np.full(shape, np.nan)


class OneInfinity(Data):
    def values(self, shape):
        values = super().values(shape)
        values.flat[0] = np.inf
        return values


class Positive(Data):
    def values(self, shape):
        return self.random.random(shape)


class Padded(ClearedOutputs):
    """A batch that is filled up with zeros."""

    def values(self, shape):
        values = super().values(shape)
        values[len(values) // 2 :] = 0
        return values


class Opening(NamedTuple):
    """How a program starts. Ordinary calls follow: under the `later` options, to a new declaration."""

    calls: list
    keying: str = "none"  # Or "bucket", or "exact".
    later: dict | None = None
    blocks: tuple = (32,)  # Each gives one fast config.


OPENINGS = {
    "ordinary": Opening([(RAGGED, Data)], "bucket"),
    "zeros": Opening([(RAGGED, Zeros)]),
    "ones": Opening([(RAGGED, Ones)]),
    "NaN": Opening([(RAGGED, NaNs)]),
    "one infinity": Opening([(RAGGED, OneInfinity)]),
    "positive values": Opening([(RAGGED, Positive)]),
    "a padded batch": Opening([(RAGGED, Padded)]),
    "cleared outputs": Opening([(RAGGED, ClearedOutputs)]),
    "weights of one": Opening([(RAGGED, FreshWeights)]),
    "small weights": Opening([(RAGGED, SmallWeights)]),
    "an empty batch": Opening([(RAGGED._replace(n=0, rows=0), Data)]),
    "one element": Opening([(Size(1, 1, 1, 1), Data)]),
    "one tile": Opening([(ONE_TILE, Data)]),
    "square sizes": Opening([(ONE_TILE, Data), (SQUARE, Data)]),
    "another size in the bucket": Opening([(SQUARE, Data)], "bucket"),
    "zeros at a new size": Opening([(SQUARE, Data), (RAGGED, Zeros)], "bucket"),
    "a served guess": Opening([(SQUARE, Data)], "exact", {"mode": "serve"}),
    "a stored winner": Opening([(SQUARE, Data)], later={"mode": "strict"}),
    "most configs alike": Opening([(RAGGED, Data)], blocks=(16, 32)),
}


def ordinary_calls(opening):
    """Those most like the opening come first, since one failed check may rule a config out for the rest."""
    last, _ = opening.calls[-1]
    alike = [(last, Data), (last, Unaligned)] if last.n else []
    sizes = [SQUARE, Size(32, 32, 64, 32), OBLONG, Size(96, 37, 64, 64), RAGGED, Size(7, 5, 7, 3)]
    return alike + [(size, Data) for size in sizes if size != last]
