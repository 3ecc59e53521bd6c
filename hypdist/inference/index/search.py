"""Shortlisting classes with faiss.

k-means splits the classes' vectors (see `tangent`) into lists. A search reads the few lists whose best
class may score highest, and keeps their best classes. A large table's vectors are product-quantised to
4-bit codes.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from hypdist.errors import require_extra
from hypdist.inference.index.host import DeviceTable, HostLink, HostPoints
from hypdist.inference.index.tangent import Tangent, class_vectors, projections
from hypdist.terminal import progress

RANK = 5
"""An index is tuned to find this many best classes."""

_SHORTLISTED_A_RANK = 4
"""A shortlist is at least this many times as long as the ranking that is asked for."""
FEW_CLASSES = 2**12
"""A table of at most this many classes is one unquantised list. Reading fewer saves next to no time."""
_TRAINING_CLASSES_A_LIST = 64
_KMEANS_ROUNDS = 10
_CODE_BITS = 4


def faiss() -> ModuleType:
    return require_extra("faiss", "index")


class Kind(NamedTuple):
    """How an index stores the classes."""

    lists: int
    width: int
    """The length of an indexed vector: dim + 3, rounded up to an even number if there are codes."""
    codes: int
    """How many 4-bit codes stand for a vector, or 0 to store it as it is."""

    @classmethod
    def suited_to(cls, classes: int, dim: int) -> Kind:
        size = dim + 3
        if classes <= FEW_CLASSES:
            return cls(1, size, 0)
        # With √classes lists, ranking the centres costs about as much as reading one list.
        lists, width = math.isqrt(classes), size + size % 2
        if dim <= 8:  # Many classes in few dimensions lie too close together for such short codes.
            return cls(lists, size, 0)
        return cls(lists, width, width if dim < 64 else width // 2)

    @property
    def name(self) -> str:
        """In the notation of faiss's `index_factory`."""
        return f"IVF{self.lists}," + (f"PQ{self.codes}x{_CODE_BITS}fsr" if self.codes else "Flat")


class Effort(NamedTuple):
    """How hard a search tries."""

    shortlist: int
    """How many classes it gives."""
    probes: int
    """How many lists it reads."""

    def widened(self, k: int, excluded: int) -> Effort:
        """The effort for a row that asks for k classes and excludes `excluded` others.

        Excluded classes may well be the row's best, and take places on its shortlist. The shortlist and the
        probes grow by the same factor, which is at least 1.
        """
        growth = max(math.sqrt(1 + excluded / RANK), _SHORTLISTED_A_RANK * (k + excluded) / self.shortlist)
        return Effort(math.ceil(growth * self.shortlist), math.ceil(growth * self.probes))


class Lists(NamedTuple):
    """The indexed classes as plain arrays, to store. faiss's own files are safe to read only if trusted."""

    projection: np.ndarray
    """(dim + 3, width): maps a row's vector into the space of the lists."""
    centres: np.ndarray
    """(lists, width)."""
    reaches: np.ndarray
    """(lists,): about how far a list's best class scores above its centre, for a row's vector of length 1."""
    codebook: np.ndarray
    """(codes, 16, width / codes): the values that each code can take. It is empty if there are no codes."""
    entries: np.ndarray
    """(classes, bytes): each class's list and its codes or vector, as faiss's `sa_encode` gives them."""

    @classmethod
    def of(cls, table: DeviceTable, kind: Kind, typical_rows: np.ndarray) -> Lists:
        """Indexes the table a block at a time, for rows whose vectors are like these."""
        library = faiss()
        for_rows, for_classes = projections(typical_rows, kind.width)
        count = min(table.classes, _TRAINING_CLASSES_A_LIST * kind.lists)
        training = class_vectors(table.take(np.random.default_rng(0).choice(table.classes, count, False)))
        mean = training.mean(axis=0)  # Taking it from every class keeps their order, and saves digits.
        training = (training - mean) @ for_classes

        centres = library.IndexFlatL2(kind.width)
        encoder = _empty_index(centres, kind)
        encoder.cp.spherical = False  # A vector's length matters.
        encoder.cp.niter = _KMEANS_ROUNDS
        encoder.cp.min_points_per_centroid = 1  # Or faiss prints a warning for a small table.
        encoder.train(training)
        squares, homes = (one[:, 0] for one in centres.search(training, 1))
        members = np.maximum(np.bincount(homes, minlength=kind.lists), 1)
        variances = np.bincount(homes, squares, kind.lists) / (members * kind.width)
        # The largest of n normal draws is about √(2 ln n) standard deviations.
        reaches = np.sqrt(2 * math.log(table.classes / kind.lists) * variances.clip(0), dtype=np.float32)

        entries, done = np.empty((table.classes, encoder.sa_code_size()), np.uint8), 0
        with progress(table.classes) as report:
            for block in table.blocks():
                encoded = encoder.sa_encode((class_vectors(block) - mean) @ for_classes)
                entries[done : done + len(encoded)] = encoded
                done += len(encoded)
                report(done, f"indexing: {done:,} of {table.classes:,} classes")
        values = library.vector_to_array(encoder.pq.centroids) if kind.codes else np.empty(0, np.float32)
        codebook = values.reshape(kind.codes, 2**_CODE_BITS, kind.width // max(kind.codes, 1))
        return cls(for_rows, centres.reconstruct_n(0, kind.lists), reaches, codebook, entries)

    @property
    def kind(self) -> Kind:
        lists, width = self.centres.shape
        return Kind(lists, width, len(self.codebook))

    def to_faiss(self) -> Any:
        """An index for searching. It raises ValueError or RuntimeError if the arrays do not fit together."""
        library, kind = faiss(), self.kind
        centres = library.IndexFlatIP(kind.width)
        centres.add(self.centres)
        index = _empty_index(centres, kind)
        if (
            self.projection.shape[1:] != (kind.width,)
            or self.reaches.shape != (kind.lists,)
            or self.codebook.size != (2**_CODE_BITS * kind.width if kind.codes else 0)
            or self.entries.shape[1:] != (index.sa_code_size(),)
        ):
            raise ValueError("its arrays' shapes do not match")
        if kind.codes:
            library.copy_array_to_vector(self.codebook.astype(np.float32).ravel(), index.pq.centroids)
        index.is_trained = True
        index.add_sa_codes(self.entries, np.arange(len(self.entries)))
        if not kind.codes:
            return index
        packed = library.IndexIVFPQFastScan(index)  # The same codes, laid out for SIMD.
        packed.referenced_objects = [centres]  # It points at these, but does not own them.
        return packed


class Search:
    """Finds classes that are likely to hold a row's best."""

    def __init__(self, lists: Lists, tangent: Tangent, link: HostLink) -> None:
        self.kind, self.tangent, self.link = lists.kind, tangent, link
        self._index = lists.to_faiss()
        self._projection, self._centres, self._reaches = (
            one.astype(np.float32) for one in (lists.projection, lists.centres, lists.reaches)
        )

    def shortlist(self, points: HostPoints, size: int, probes: int) -> np.ndarray:
        """The ids (rows, size) of the best classes in the `probes` best lists, best first, padded with −1."""
        library, probes = faiss(), min(probes, self.kind.lists)
        vectors, lists, at_centres = self._promising(points, probes)
        scores, ids = np.empty((len(vectors), size), np.float32), np.empty((len(vectors), size), np.int64)
        # Only this form of the call takes parameters, which threads that share an index need.
        pointers = map(library.swig_ptr, (lists, at_centres, scores, ids))
        parameters = library.SearchParametersIVF(nprobe=probes)
        self._index.search_preassigned_c(
            len(vectors), library.swig_ptr(vectors), size, *pointers, False, parameters
        )
        return ids

    def _promising(self, points: HostPoints, probes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' vectors, the lists (rows, probes) to read for them, and those lists' centres' scores.

        faiss would choose lists by their centres alone, and pass over wide ones that hold a good class.
        """
        # Row by row, since a whole batch's product rounds by the batch's size, which can change a shortlist.
        vectors = (self.tangent.row_vectors(points, self.link)[:, None] @ self._projection)[:, 0]
        # faiss must not meet a NaN. Scoring the shortlist brings it back, and then it is reported.
        vectors = np.where(np.isfinite(vectors), vectors, 1).astype(np.float32)
        at_centres = (vectors[:, None] @ self._centres.T)[:, 0]
        promise = at_centres + np.sqrt(np.square(vectors).sum(axis=1, keepdims=True)) * self._reaches
        rows, lists = np.arange(len(vectors))[:, None], np.argpartition(-promise, probes - 1)[:, :probes]
        lists = lists[rows, np.argsort(-promise[rows, lists])].astype(np.int64)
        return vectors, lists, at_centres[rows, lists]


def _empty_index(centres: Any, kind: Kind) -> Any:
    """An untrained faiss index of this kind.

    Any codes quantise a vector minus its list's centre, so they need only tell apart the classes of one list.
    """
    library = faiss()
    metric = library.METRIC_INNER_PRODUCT
    if kind.codes:
        return library.IndexIVFPQ(centres, kind.width, kind.lists, kind.codes, _CODE_BITS, metric)
    return library.IndexIVFFlat(centres, kind.width, kind.lists, metric)
