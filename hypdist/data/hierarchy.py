"""Hierarchies in which a node may have several parents."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np

from hypdist.data import spelling
from hypdist.data.classes import Classes
from hypdist.data.ragged import Ragged
from hypdist.data.rows import Label, Reading
from hypdist.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Hierarchy:
    names: Sequence[str]
    parents: Ragged

    def for_classes(self, classes: Classes, reading: Reading, where: str) -> Hierarchy:
        """With its nodes spelled as the classes are. It raises if it does not seem to be theirs."""
        absent = Classes(
            [classes.labels[index] for index in np.flatnonzero(self.nodes(classes.labels) < 0).tolist()]
        )
        names, others = list(self.names), np.flatnonzero(classes.ids(self.names) < 0)
        if len(absent):
            strangers = [names[node] for node in others]
            for node, label in zip(others, spelling.matched(strangers, absent, reading, where), strict=True):
                names[node] = str(label)
        hierarchy = self
        if names != self.names:
            spelled = dict(zip(self.names, names, strict=True))
            hierarchy = Hierarchy.of(
                ((spelled[child], spelled.get(parent, "")) for child, parent in self.edges()), where
            )
        nodes = hierarchy.nodes(classes.labels)
        if (nodes < 0).all():
            reading.doubt(
                f"{where} has none of the classes: it has {self.names[0]!r} where they have "
                f"{classes.labels[0]!r}"
            )
        hierarchy.require_upright(nodes[nodes >= 0], reading, where)
        return hierarchy

    def require_upright(self, classes: np.ndarray, reading: Reading, where: str) -> None:
        """With its columns reversed, the nodes of the `classes`, or else all its nodes, are mostly roots."""
        has_parent, has_child = self.parents.lengths() > 0, np.zeros(len(self.names), bool)
        has_child[self.parents.values] = True
        is_root, is_leaf = has_child & ~has_parent, has_parent & ~has_child
        counted = classes if (is_root | is_leaf)[classes].any() else np.arange(len(self.names))
        roots, leaves = counted[is_root[counted]], counted[is_leaf[counted]]
        if len(roots) > len(leaves) and is_root.sum() >= is_leaf.sum():
            reading.doubt(
                f"{where} has {self.names[roots[0]]!r} as a root, and more such roots ({len(roots):,}) than "
                f"leaves ({len(leaves):,}), so its columns seem to be reversed; the child comes first, "
                "unless a header line says parent and child"
            )

    @classmethod
    def of(cls, edges: Iterable[Sequence[str]], where: str = "the hierarchy") -> Hierarchy:
        """From (child, parent) pairs. An empty parent marks a root, and a node as its own is passed over."""
        ids: dict[str, int] = {}
        pairs = np.fromiter(
            (ids.setdefault(name, len(ids)) if name else -1 for edge in edges for name in edge), np.int64
        ).reshape(-1, 2)
        pairs = pairs[(pairs[:, 1] >= 0) & (pairs[:, 1] != pairs[:, 0])]
        children, parents = np.divmod(np.unique(pairs[:, 0] * len(ids) + pairs[:, 1]), len(ids))
        lengths = np.bincount(children, minlength=len(ids))
        hierarchy = cls(list(ids), Ragged.from_lengths(parents.astype(np.int32), lengths))
        if cycle := hierarchy._cycle():
            raise UsageError(f"{where} has a cycle: {' → '.join(cycle)}")
        return hierarchy

    def direct(self) -> Hierarchy:
        """Without the edges that others imply, of which a closure is full. They would shorten its paths."""
        count, kept = len(self.names), np.ones(len(self.parents.values), bool)
        several = np.flatnonzero(self.parents.lengths() > 1)
        for nodes in np.array_split(several, 1 + len(several) // 10_000):
            owners, entries = self.parents.entries(nodes)
            edges = level = owners.astype(np.int64) * count + self.parents.values[entries]
            beyond = edges[:0]
            while len(level):
                owners, above = self.parents.entries(level % count)
                level = np.setdiff1d(level[owners] // count * count + self.parents.values[above], beyond)
                beyond = np.concatenate([beyond, level])
            kept[entries[np.isin(edges, beyond)]] = False
        starts = np.concatenate([[0], np.cumsum(kept)])[self.parents.starts]
        return Hierarchy(self.names, Ragged(self.parents.values[kept], starts))

    def _parents_of(self, node: int) -> list[int]:
        return self.parents.part(node, node + 1).values.tolist()

    def edges(self) -> list[tuple[str, str]]:
        """What `of` takes."""
        return [
            (name, parent)
            for node, name in enumerate(self.names)
            for parent in [self.names[i] for i in self._parents_of(node)] or [""]
        ]

    def _cycle(self) -> list[str]:
        """Peels off leaves; what stays is a cycle or lies above one."""
        children = np.bincount(self.parents.values, minlength=len(self.names))
        leaves = np.flatnonzero(children == 0)
        while len(leaves):
            above, lost = np.unique(self.parents.values[self.parents.entries(leaves)[1]], return_counts=True)
            children[above] -= lost
            leaves = above[children[above] == 0]
        left = np.flatnonzero(children).tolist()
        below = {parent: node for node in left for parent in self._parents_of(node)}
        path: dict[int, int] = {}
        node = left[0] if left else None
        while node is not None and node not in path:
            path[node], node = len(path), below[node]
        return [] if node is None else [self.names[i] for i in [node, *reversed(list(path)[path[node] :])]]

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {name: node for node, name in enumerate(self.names)}

    def nodes(self, labels: Iterable[Label]) -> np.ndarray:
        """Each label's node, or −1."""
        return np.fromiter((self._ids.get(str(label), -1) for label in labels), np.int64)

    def climb(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each node with itself and each ancestor, sorted: (index into `nodes`, ancestor, fewest steps)."""
        count = len(self.names)
        levels = [np.arange(len(nodes)) * count + nodes]
        while len(levels[-1]):
            owners, entries = self.parents.entries(levels[-1] % count)
            levels.append(np.unique(levels[-1][owners] // count * count + self.parents.values[entries]))
        keys, first = np.unique(np.concatenate(levels), return_index=True)
        return *np.divmod(keys, count), np.repeat(np.arange(len(levels)), list(map(len, levels)))[first]

    @functools.cached_property
    def depths(self) -> np.ndarray:
        """Each node's level: 1 for a root, and otherwise one more than its deepest parent's."""
        depths = np.ones(len(self.names), np.int64)
        children = np.repeat(np.arange(len(self.names)), self.parents.lengths())
        while (depths[children] <= (above := depths[self.parents.values])).any():
            np.maximum.at(depths, children, above + 1)
        return depths

    def ancestors(self) -> Ragged:
        """Each node's ancestors, without itself."""
        values, lengths = [], []
        for nodes in np.array_split(np.arange(len(self.names)), 1 + len(self.names) // 50_000):
            owners, above, steps = self.climb(nodes)
            values.append(above[steps > 0].astype(np.int32))
            lengths.append(np.bincount(owners) - 1)
        return Ragged.from_lengths(np.concatenate(values), np.concatenate(lengths))

    def tops(self, labels: Sequence[Label]) -> list[str | None]:
        """Each label's nearest ancestor, or itself, on the highest level at which these labels part.

        None for a label above that level, or outside the hierarchy.
        """
        nodes = self.nodes(labels)
        known = np.flatnonzero(nodes >= 0)
        owners, above, steps = self.climb(nodes[known])
        reached = np.unique(above)
        level = reached[self.parents.lengths(reached) == 0]
        children, entries = self.parents.entries(reached)
        while len(level) == 1 and len(below := reached[children[self.parents.values[entries] == level[0]]]):
            level = below
        tops: list[str | None] = [None] * len(labels)
        on_level = np.flatnonzero(np.isin(above, level))
        for entry in on_level[np.argsort(-steps[on_level], kind="stable")]:  # The nearest comes last.
            tops[known[owners[entry]]] = self.names[above[entry]]
        return tops

    def distances(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The fewest edges between pairs of nodes, by way of a common ancestor. All roots share a parent."""
        keys, steps, through_top = [], [], np.zeros(len(left))
        for nodes in (left, right):
            owners, above, taken = self.climb(nodes)
            keys.append(owners * len(self.names) + above)
            steps.append(taken)
            depth, root = np.full(len(nodes), np.inf), self.parents.lengths(above) == 0
            np.minimum.at(depth, owners[root], taken[root] + 1)
            through_top += depth
        common, i, j = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
        np.minimum.at(through_top, common // len(self.names), steps[0][i] + steps[1][j])
        return through_top
