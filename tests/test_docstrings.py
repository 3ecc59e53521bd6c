"""Every public name documents its arguments and has an example, and the examples run."""

import doctest
import inspect
import re

import pytest

import hypdist
from hypdist.inference.classifier import Classifier
from hypdist.manifolds import Manifold, isometry_mappings

TABLE_METHODS = ("__call__", "get_weights", "set_weights", "take", "lookup")


def exported():
    """The public functions and classes, by name."""
    modules = hypdist, hypdist.heads, hypdist.manifolds, hypdist.optim, hypdist.serving, hypdist.testing
    found = {name: getattr(module, name) for module in modules for name in module.__all__}
    for name, function in inspect.getmembers(isometry_mappings, inspect.isfunction):
        if function.__module__ == isometry_mappings.__name__:
            found[name] = function
    return {name: thing for name, thing in found.items() if not inspect.ismodule(thing)}


def table_methods(classes):
    """The public methods of the heads and of `Embedding`. One that several inherit is listed once."""
    tables = [cls for cls in classes if issubclass(cls, hypdist.heads.Head | hypdist.Embedding)]
    methods = [getattr(cls, name) for cls in tables for name in TABLE_METHODS if hasattr(cls, name)]
    return {method.__qualname__: method for method in methods}


def manifold_methods(classes):
    """The public methods of each manifold. An override inherits the docstring of the base class."""
    return {
        f"{cls.__name__}.{name}": method
        for cls in classes
        if issubclass(cls, Manifold)
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith("_")
    }


EXPORTED = exported()
CLASSES = [thing for thing in EXPORTED.values() if inspect.isclass(thing)]
WITH_EXAMPLES = EXPORTED | table_methods(CLASSES) | {"isometry_mappings": isometry_mappings}
CALLABLES = EXPORTED | table_methods(CLASSES) | manifold_methods(CLASSES)
CALLABLES |= {
    f"Classifier.{name}": getattr(Classifier, name)
    for name in ("predict", "evaluate", "calibrate", "embed", "add_classes", "export")
}
del CALLABLES["Config"]  # Each field has a docstring of its own, which is also its option's help.


def section(thing, title):
    """The indented lines under a docstring's heading, or nothing."""
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)+)", f"{inspect.getdoc(thing)}\n", re.MULTILINE)
    return found[1] if found else ""


def signature(thing):
    return inspect.signature(thing.__init__ if inspect.isclass(thing) else thing)


def test_each_kind_of_name_is_found():
    assert {"top_k", "DistanceHead", "pv_to_poincare", "Head.take", "Poincare.busemann"} <= set(CALLABLES)


@pytest.mark.parametrize("name", CALLABLES)
def test_the_arguments_are_listed_in_order(name):
    documented = re.findall(r"^    \*{0,2}(\w+): \S", section(CALLABLES[name], "Args"), re.MULTILINE)
    assert documented == [one for one in signature(CALLABLES[name]).parameters if one != "self"]


@pytest.mark.parametrize("name", [name for name in CALLABLES if not inspect.isclass(CALLABLES[name])])
def test_a_result_is_described(name):
    returns_something = signature(CALLABLES[name]).return_annotation not in (None, "None")
    assert bool(section(CALLABLES[name], "Returns")) == returns_something


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_there_is_an_example(name):
    thing = WITH_EXAMPLES[name]
    assert thing.__doc__, "a class needs a docstring of its own, and not its base's"
    examples = doctest.DocTestParser().get_examples(section(thing, "Example"))
    assert any(example.want for example in examples), "the example must show a value"


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With no globals, each example must import what it uses, as a reader who pastes it would.
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(WITH_EXAMPLES[name]), {}, name, None, 0)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert attempted and not failed, "".join(report)
