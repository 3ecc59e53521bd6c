import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "hypdist"
LAYERS = [
    {"errors", "choices", "cores"},
    {"terminal"},
    {"parts", "folders", "private_apis"},
    {"manifolds", "sharding"},
    {"kernels"},
    {"heads"},
    {"losses", "optim", "nn_layers", "testing"},
    {"fused", "data"},
    {"encoders"},
    {"model"},
    {"runs"},
    {"inference", "saving"},
    {"training"},
    {"config", "diagnosis", "plots", "reports", "serving"},
    {"trainer"},
    {"cli", "sklearn"},
    {"__init__", "__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = [
                    *(node.module.split(".") if isinstance(node, ast.ImportFrom) else ()),
                    *alias.name.split("."),
                ]
                if parts[0] == "hypdist" and parts[1:] != ["__version__"]:
                    yield (*parts, "__init__")[1]


EDGES = {
    (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), target)
    for path in PACKAGE.rglob("*.py")
    for target in imported(path)
}


def test_imports_point_one_way():
    assert ("cli", "training") in EDGES
    assert {(a, b) for a, b in EDGES if a != b and LEVELS[a] <= LEVELS[b]} == set()


def test_only_the_ways_in_see_the_flat_config():
    assert {a for a, b in EDGES if b == "config"} == {"config", "trainer", "cli", "sklearn", "__init__"}
