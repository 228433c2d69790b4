"""`PairScores`: listed pairs of images, with a matcher's scores or with files to score."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pytest_leakage.data.embeddings import Embeddings
from pytest_leakage.data.file_lookup import locate_files
from pytest_leakage.data.labels import Column, merge_spellings, validate_labels_type
from pytest_leakage.data.pair_columns import (
    EncodedColumn,
    encode_column,
    encode_sides,
    normalize_identity,
    to_genuine_mask,
    to_scores,
)
from pytest_leakage.data.pandas_index import validate_index_order
from pytest_leakage.data.probe_set import ProbeSet
from pytest_leakage.data.provenance import Provenance
from pytest_leakage.data.readers.formats import wrap_table_errors
from pytest_leakage.data.readers.pair_tables import read_pair_table
from pytest_leakage.errors import UsageError
from pytest_leakage.results import ModelInfo, Source
from pytest_leakage.utils.validation import MAX_LISTED_PAIRS, validate_count

type PathLike = str | os.PathLike[str]


class PairScores:
    """Pairs of images with their scores, from any matcher.

    Args:
        scores: The similarity of each pair. None or NaN where the matcher gave no score.
        is_genuine: Whether each pair shows one person.
        labels: Maps each attribute to one value per pair. Give None for a pair that spans two
            groups, which is then excluded.
        identity: Two sequences: the person in each pair's first image, and in its second. Without
            it, the confidence bounds assume that the pairs are independent.
        is_distance: Whether lower scores are closer.
        name: The matcher's name in the report.

    Attributes:
        scores: None if the pairs name files that have yet to be scored.
        files: The two file names of each pair, if a table gave them.
        side_labels: The two sides' labels, for each attribute that a table gave by side.
        is_similarity: Whether a table's column is named as a similarity, so higher is closer.
        embeddings: The vectors of `probe_set`, in the result of `with_embeddings`.
    """

    def __init__(
        self,
        scores: Iterable[float | None] | None,
        is_genuine: Iterable[Any],
        labels: Mapping[str, Iterable[Any]],
        identity: Sequence[Iterable[Any]] | None = None,
        *,
        is_distance: bool = False,
        name: str = "your matcher",
    ) -> None:
        self.scores = None if scores is None else to_scores(scores)
        count = len(is_genuine if self.scores is None else self.scores)  # type: ignore[arg-type]
        if not count:
            raise UsageError("there are no pairs.")
        validate_count(count, MAX_LISTED_PAIRS, "pairs", "Take a sample of the impostor pairs.")
        self.is_genuine = to_genuine_mask(is_genuine, count)
        validate_labels_type(labels)
        self.labels: dict[str, Column] = {
            str(key): merge_spellings(
                encode_column(values, count, f"the attribute {key!r}").decode_values()
            )
            for key, values in labels.items()
        }
        self.identity: EncodedColumn | None = None
        if identity is not None:
            self.identity = encode_sides(identity, count, "identity", normalize_identity)
        sides: dict[str, Any] = {
            f"identity[{n}]": side for n, side in enumerate(() if identity is None else identity)
        }
        validate_index_order(labels, scores=scores, is_genuine=is_genuine, **sides)
        self.is_distance, self.is_similarity = is_distance, False
        self.side_labels: dict[str, EncodedColumn] = {}
        self.provenance = Provenance(Source("your pairs"), ModelInfo(name))
        self.files: EncodedColumn | None = None
        self.embeddings: Embeddings | None = None
        self._location: tuple[Path, Path | None] = Path(), None

    def __len__(self) -> int:
        return len(self.is_genuine)

    def __repr__(self) -> str:
        return f"<PairScores: {len(self):,} pairs labelled with {', '.join(self.labels)}>"

    @classmethod
    def from_table(
        cls,
        path: PathLike,
        *,
        score: str | None = None,
        labels: PathLike | None = None,
        directory: PathLike | None = None,
    ) -> PairScores:
        """Read pairs that have a score, or that name two files.

        Args:
            path: A table of pairs, BFW's datatable, a pair list of LFW, or RFW's directory.
            score: The column of scores. Required unless the only candidate is called `score`,
                `similarity` or `distance`.
            labels: A label table to take the attributes from, by file or by identity.
            directory: The base of relative file paths, as in `ProbeSet.from_table`.
        """
        path = Path(path).absolute()
        table = read_pair_table(path, score, None if labels is None else Path(labels))
        with wrap_table_errors(path):
            pairs = cls(
                table.scores,
                table.is_genuine,
                table.labels,
                is_distance=table.is_distance,
                name=score or "your matcher",
            )
        pairs.identity, pairs.files = table.identity, table.files
        pairs.side_labels, pairs.is_similarity = table.side_labels, table.is_similarity
        pairs.provenance = replace(pairs.provenance, source=Source(table.source_name))
        pairs._location = table.base, None if directory is None else Path(directory).absolute()
        return pairs

    @cached_property
    def probe_set(self) -> ProbeSet:
        """The distinct files of the pairs, with the labels and the identity that those give."""
        if self.files is None:
            raise UsageError("the pairs name no files. Read them with PairScores.from_table.")
        codes, names = self.files

        def assign_to_files(column: EncodedColumn) -> Column:
            values, file_codes = np.broadcast_to(column.codes, codes.shape), np.full(len(names), -1)
            # An impostor pair may have the label of its other side, so genuine pairs have priority.
            offsets = (self.is_genuine & (values >= 0)) * len(column.names)
            np.maximum.at(file_codes, codes.ravel(), (values + offsets).ravel())
            file_codes[file_codes >= len(column.names)] -= len(column.names)
            return EncodedColumn(file_codes, column.names).decode_values()

        labels = {
            name: assign_to_files(encode_column(column, len(self), name))
            for name, column in self.labels.items()
        }
        identity = None if self.identity is None else assign_to_files(self.identity)
        paths = locate_files(names, *self._location)
        return ProbeSet(paths, labels, identity, source=self.provenance.source)

    def with_embeddings(self, embeddings: Embeddings) -> PairScores:
        """Return a copy whose scores are those of `embeddings`, under the gate's comparator.

        Args:
            embeddings: The vectors of `probe_set`, in its order.
        """
        probe_set = self.probe_set
        expected = Embeddings, len(probe_set), probe_set.labels, probe_set.identity
        fields = (getattr(embeddings, name, None) for name in ("labels", "identity"))
        if (type(embeddings), len(embeddings), *fields) != expected:
            raise UsageError("embeddings must be those of this probe set: embed(pairs.probe_set).")
        pairs = copy.copy(self)
        pairs.scores, pairs.is_distance, pairs.embeddings = None, False, embeddings
        pairs.provenance = embeddings.provenance
        return pairs
