import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hypdist.data.hierarchy import Hierarchy
from hypdist.data.rows import Reading
from hypdist.data.side_files import read_hierarchy

EDGES = {("cat", "pet"), ("cat", "007"), ("pet", "NA"), ("007", "NA"), ("NA", "")}


@pytest.mark.parametrize(
    "content",
    [
        "child\tparent\ncat\tpet\ncat\t007\npet\tNA\n007\tNA\nNA\t\n",
        "\ufeffParent;Child;Note\r\npet;cat;\r\n\r\n007;cat;x\r\nNA;pet;\r\nNA;007;\r\nNA;007;\r\n",
        "cat,pet\ncat,007\npet,NA\n007,NA",
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    (tmp_path / "tree").write_bytes(content.encode())
    assert set(read_hierarchy(tmp_path / "tree", Reading()).edges()) == EDGES


@pytest.mark.parametrize(
    "content, message",
    [
        ("a,b\nb,a\n", "cycle: . → . → ."),
        ("leaf,a\na,b\nb,c\nc,a\nc,top\n", "cycle: (a → b → c → a|b → c → a → b|c → a → b → c)$"),
        ("child,parent\n,a\n", "line 2: the child is empty"),
        ("parent of,item\n1,2\n", "line 1: name the hierarchy's columns"),
        ("a,b,c\n", "line 1: name the hierarchy's columns"),
        ("child,parent\n", "no rows"),
        ("", "it is empty"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, content, message):
    (tmp_path / "tree").write_text(content)
    with pytest.raises(ValueError, match=f"tree.*{message}"):
        read_hierarchy(tmp_path / "tree", Reading())


@given(st.sets(st.sampled_from(list(itertools.combinations(range(7), 2)))))
def test_ancestors_and_distances_equal_a_plain_search(edges):
    tree = Hierarchy.of([*((str(n), "") for n in range(7)), *((str(a), str(b)) for a, b in edges)])
    up = np.where(np.eye(8), 0, np.inf)  # Node 7 stands above the roots.
    for node in reversed(range(7)):
        for parent in [b for a, b in edges if a == node] or [7]:
            up[node] = np.minimum(up[node], 1 + up[parent])
    for node in range(7):
        assert tree.ancestors().part(node, node + 1).values.tolist() == [
            n for n in range(7) if 0 < up[node, n] < 9
        ]
    left, right = np.divmod(np.arange(49), 7)
    np.testing.assert_array_equal(tree.distances(left, right), (up[left] + up[right]).min(axis=1))


def test_tops_are_on_the_highest_level_where_the_labels_part():
    edges = [
        "life all",
        "animal life",
        "plant life",
        "cat animal",
        "fern plant",
        "odd fern",
        "odd animal",
        "a b",
    ]
    tree = Hierarchy.of(edge.split() for edge in edges)
    labels = ["cat", "plant", "odd", "life", "stranger"]
    assert tree.tops(labels) == ["animal", "plant", "animal", None, None]
    assert tree.tops(["cat", "a"]) == ["all", "b"]


PETS = "cat feline, feline mammal, dog canine, canine mammal"


@pytest.mark.parametrize("more", ["", ", cat mammal, dog mammal", ", cat cat, mammal mammal, cat mammal"])
def test_a_closure_and_a_node_as_its_own_parent_change_no_distance(tmp_path, capsys, more):
    (path := tmp_path / "tree").write_text((PETS + more).replace(", ", "\n").replace(" ", "\t"))
    tree = read_hierarchy(path, Reading())
    assert tree.distances(tree.nodes(["cat"]), tree.nodes(["dog"])).tolist() == [4]
    assert capsys.readouterr().err == ""


def test_only_implied_edges_go():
    rng = np.random.default_rng(0)
    reach = edges = np.tril(rng.random((30, 30)) < 0.2, -1)
    for _ in range(5):
        reach = reach | reach @ reach
    direct = Hierarchy.of((str(a), str(b)) for a, b in np.argwhere(edges)).direct().edges()
    assert {(int(a), int(b)) for a, b in direct if b} == {*map(tuple, np.argwhere(edges & ~(reach @ reach)))}


def test_reversed_columns_are_refused(tmp_path):
    (path := tmp_path / "tree").write_text(
        "\n".join(",".join(pair.split()[::-1]) for pair in PETS.split(", "))
    )
    with pytest.raises(
        ValueError, match=r"roots \(2\) than leaves \(1\), so its columns seem to be reversed"
    ):
        read_hierarchy(path, Reading())
