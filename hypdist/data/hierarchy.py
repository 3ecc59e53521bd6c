"""Hierarchies in which a node may have several parents.

Several methods climb from many nodes at once. They pack each pair of a starting point's index and a node
reached from it into one integer, `index * count + node`, so that NumPy's set operations work on the pairs.
"""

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
        """This hierarchy with its nodes spelled as the classes are, such as cat for Cat.

        It raises if no class is in it, or if it seems to be upside down.
        """
        # Only the classes that have no node are matched, and only with the nodes that are no class.
        without_node = np.flatnonzero(self.nodes(classes.labels) < 0).tolist()
        unmatched_classes = Classes([classes.labels[index] for index in without_node])
        unmatched_nodes = np.flatnonzero(classes.ids(self.names) < 0)
        names = list(self.names)
        if len(unmatched_classes):
            unmatched_names = [names[node] for node in unmatched_nodes]
            respelled = spelling.matched(unmatched_names, unmatched_classes, reading, where)
            for node, label in zip(unmatched_nodes, respelled, strict=True):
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
        if not reading.exact_labels:
            hierarchy._require_one_spelling(reading, where)
        hierarchy.require_upright(nodes[nodes >= 0], reading, where)
        return hierarchy

    def _require_one_spelling(self, reading: Reading, where: str) -> None:
        """A parent that is misspelled becomes a root of its own, and cuts its branch off."""
        nodes = Classes(self.names)
        for root in np.unique(self.parents.values[self.parents.lengths(self.parents.values) == 0]).tolist():
            name = self.names[root]
            if others := [one for one in nodes.lookalikes(name) if one != name]:
                reading.doubt(
                    f"{where} has the root {name!r} and the node {others[0]!r}; if they are one, write them "
                    "alike, and if they are two, pass --exact-labels"
                )

    def require_upright(self, classes: np.ndarray, reading: Reading, where: str) -> None:
        """Raises if the file's child and parent columns seem to be swapped, which turns leaves into roots.

        The sign is more roots than leaves among `classes`, which are node ids. If none of those is either,
        all nodes are counted. A hierarchy with fewer roots than leaves overall always passes.
        """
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
        """From (child, parent) pairs. A pair whose parent is "" or the child itself adds only the node."""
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
        """The transitive reduction: this hierarchy without edges to ancestors that a longer path reaches too.

        A file may list every ancestor of a node as its parent, and those shortcuts would shorten distances.
        """
        count, kept = len(self.names), np.ones(len(self.parents.values), bool)
        several = np.flatnonzero(self.parents.lengths() > 1)
        for nodes in np.array_split(several, 1 + len(several) // 10_000):
            owners, entries = self.parents.entries(nodes)
            edges = level = owners.astype(np.int64) * count + self.parents.values[entries]
            beyond = edges[:0]  # The ancestors that are reached in two steps or more.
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
        """The (child, parent) pairs, as `of` takes them. A root has the parent ""."""
        return [
            (name, parent)
            for node, name in enumerate(self.names)
            for parent in [self.names[i] for i in self._parents_of(node)] or [""]
        ]

    def _cycle(self) -> list[str]:
        """The names along one cycle, with the first repeated at the end. Empty if there is none."""
        # Remove leaves until there are none. Each node that is left is on a cycle or above one.
        children = np.bincount(self.parents.values, minlength=len(self.names))
        leaves = np.flatnonzero(children == 0)
        while len(leaves):
            above, lost = np.unique(self.parents.values[self.parents.entries(leaves)[1]], return_counts=True)
            children[above] -= lost
            leaves = above[children[above] == 0]
        left = np.flatnonzero(children).tolist()
        # Each of those has a child among them, so walking down must come back to a node on the path.
        below = {parent: node for node in left for parent in self._parents_of(node)}
        path: dict[int, int] = {}
        node = left[0] if left else None
        while node is not None and node not in path:
            path[node], node = len(path), below[node]
        if node is None:
            return []
        downwards = list(path)[path[node] :]
        return [self.names[i] for i in [node, *reversed(downwards)]]

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {name: node for node, name in enumerate(self.names)}

    def nodes(self, labels: Iterable[Label]) -> np.ndarray:
        """Each label's node, or −1."""
        return np.fromiter((self._ids.get(str(label), -1) for label in labels), np.int64)

    def climb(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every ancestor of each of `nodes`, where a node is its own ancestor at 0 steps.

        Returns three arrays with an entry for each such pair, sorted by the first two: the index into
        `nodes`, the ancestor, and the fewest steps up to it.
        """
        count = len(self.names)
        levels = [np.arange(len(nodes)) * count + nodes]
        while len(levels[-1]):
            owners, entries = self.parents.entries(levels[-1] % count)
            levels.append(np.unique(levels[-1][owners] // count * count + self.parents.values[entries]))
        keys, first = np.unique(np.concatenate(levels), return_index=True)
        steps = np.repeat(np.arange(len(levels)), list(map(len, levels)))
        owners, ancestors = np.divmod(keys, count)
        return owners, ancestors, steps[first]  # A pair's first occurrence has the fewest steps.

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
        """The main branch that each label is in, such as animal or plant.

        The branches are the labels' roots; if they all share one root, its children that lead to a label; and
        so on down, until there are several. A label in several branches gets the nearest. One that is above
        the branches, or outside the hierarchy, gets None.
        """
        nodes = self.nodes(labels)
        known = np.flatnonzero(nodes >= 0)
        owners, above, steps = self.climb(nodes[known])
        reached = np.unique(above)
        level = reached[self.parents.lengths(reached) == 0]
        children, entries = self.parents.entries(reached)
        while len(level) == 1:  # Go down until the hierarchy forks.
            below = reached[children[self.parents.values[entries] == level[0]]]
            if not len(below):
                break
            level = below
        tops: list[str | None] = [None] * len(labels)
        on_level = np.flatnonzero(np.isin(above, level))
        for entry in on_level[np.argsort(-steps[on_level], kind="stable")]:  # The nearest comes last.
            tops[known[owners[entry]]] = self.names[above[entry]]
        return tops

    def distances(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The fewest edges from each of `left` to its partner in `right`, by way of a common ancestor.

        All roots count as children of one imaginary node, so every pair has a distance.
        """
        keys, steps = [], []
        shortest = np.zeros(len(left))  # First through that node, then through any real common ancestor.
        for nodes in (left, right):
            owners, above, taken = self.climb(nodes)
            keys.append(owners * len(self.names) + above)
            steps.append(taken)
            depth, root = np.full(len(nodes), np.inf), self.parents.lengths(above) == 0
            np.minimum.at(depth, owners[root], taken[root] + 1)
            shortest += depth
        common, i, j = np.intersect1d(keys[0], keys[1], assume_unique=True, return_indices=True)
        np.minimum.at(shortest, common // len(self.names), steps[0][i] + steps[1][j])
        return shortest
