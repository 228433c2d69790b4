"""Split columns of 16-, 32- or 64-bit words into bytes, as when packed bits are viewed as words."""

import numpy as np

from pytest_leakage.utils.arrays import Floats, select_evenly_spaced

WORD_SIZES = (2, 4, 8)  # in bytes
MIN_RELATIVE_SPREAD = 0.2  # of the word's range. It is 0.29 for random bits, less for a bell curve
MAX_INSPECTED_ROWS = 256


class WordSplitter:
    """Fitted to the columns of `vectors` whose integers fill the range of a word."""

    def __init__(self, vectors: Floats) -> None:
        values = vectors[select_evenly_spaced(len(vectors), MAX_INSPECTED_ROWS)]
        is_integer = (values == np.rint(values)).all(axis=0)
        spreads = values.clip(-(2.0**70), 2.0**70).std(axis=0, dtype=np.float64)
        self._word_sizes = np.zeros(vectors.shape[1], dtype=np.intp)
        for size in WORD_SIZES:
            fills_range = (spreads > MIN_RELATIVE_SPREAD * 256.0**size) & (spreads < 256.0**size)
            self._word_sizes[is_integer & fills_range] = size

    def transform(self, vectors: Floats) -> Floats:
        """Return `vectors` with each word replaced by its bytes."""
        if not self._word_sizes.any():
            return vectors
        byte_columns = [
            vectors[:, self._word_sizes > index] // 256.0**index % 256
            for index in range(self._word_sizes.max())
        ]
        return np.hstack([vectors[:, self._word_sizes == 0], *byte_columns])
