import tomllib
from pathlib import Path

from packaging.requirements import Requirement


def test_every_requirement_has_a_lower_bound():
    """Without one, a resolver may go back years to settle a conflict. `.ci/oldest` tries the bounds."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    requirements = [Requirement(line) for group in groups for line in group]
    bounded = {one.name for one in requirements if {">=", "=="} & {part.operator for part in one.specifier}}
    unbounded = {one.name for one in requirements if not one.specifier}
    assert {one.name for one in requirements} - bounded == {"hypdist"}
    assert unbounded <= {"hypdist", "jax", "etils"}  # These only add an extra to a bounded requirement.
