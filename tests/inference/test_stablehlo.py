import re

import jax
import jaxlib
import pytest

import hypdist
from tests.pictures import write_folder


@pytest.mark.slow
def test_an_export_multiplies_in_float32_and_names_the_jax_that_it_needs(tmp_path):
    images = write_folder(tmp_path / "images", 4)
    settings = hypdist.Config(train=images, out=tmp_path / "run", dim=4, steps=1, mesh="1x1")
    hypdist.train(settings).export(out := tmp_path / "out", to="stablehlo")

    text = jax.export.deserialize(bytearray((out / "model.stablehlo").read_bytes())).mlir_module()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution|dynamic_conv).*", text)
    assert any("dot_general" in line for line in products) and any("conv" in line for line in products)
    assert [line for line in products if line.count("HIGHEST") != 2] == []

    for needed in (f"jax>={jax.__version__}", f"jaxlib>={jaxlib.__version__}"):
        assert needed in (out / "requirements.txt").read_text().split()
        assert needed in (out / "README.md").read_text()
