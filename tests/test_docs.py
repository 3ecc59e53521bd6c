import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hypdist
from hypdist.cli import VERBS
from tests.small_run import logged

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: page.read_text(encoding="utf-8") for name, page in PAGES.items()}


@pytest.mark.parametrize("name", [name for name in PAGES if "```python" in TEXTS[name]])
@pytest.mark.slow
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "\n".join(re.findall(r"```python\n(.*?)```", TEXTS[name], re.DOTALL))
    assert "assert" in program
    if "import hyperbolix" in program:
        pytest.importorskip("hyperbolix")
    exec(compile(program, name, "exec"), {"__name__": "example"})


@pytest.mark.slow
def test_the_quickstart_runs(tmp_path):
    script = "\n".join(re.findall(r"```sh\n(.*?)```", TEXTS["quickstart.md"], re.DOTALL))
    script = f'hypdist() {{ "{sys.executable}" -m hypdist "$@"; }}\n{script}'
    printed = subprocess.check_output(["bash", "-euc", script], cwd=tmp_path, encoding="utf-8")
    assert printed.startswith('{"labels": ["dog"') and (tmp_path / "pets-model/model.safetensors").exists()
    first, second = (logged(tmp_path / "runs" / name, "loss") for name in ("pets", "mesh"))
    np.testing.assert_allclose(second, first, atol=1e-4)


def test_links_lead_somewhere():
    for name, page in PAGES.items():
        for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", TEXTS[name]):
            assert (page.parent / target).exists(), f"{name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", TEXTS[Path(target).name], re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
                assert anchor in anchors, f"{name}: {anchor}"


def test_the_api_page_has_every_name_and_its_arguments():
    page = TEXTS["api.md"]
    modules = hypdist, hypdist.heads, hypdist.manifolds, hypdist.optim, hypdist.serving, hypdist.testing
    names = [name for module in modules for name in module.__all__] + [f"hypdist {verb}" for verb in VERBS]
    assert [name for name in names if not re.search(rf"`{name}[`(]", page)] == []
    for name, arguments in re.findall(r"\[`(\w+)\((.*?)\)`", page):
        found = getattr(hypdist, name)
        parameters = inspect.signature(found.__init__ if inspect.isclass(found) else found).parameters
        assert re.findall(r"\w+", arguments) == [one for one in parameters if one != "self"], name
