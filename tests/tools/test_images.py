import pytest

from tools import images


@pytest.mark.slow
def test_both_pipelines_give_batches_of_the_same_shape(tmp_path):
    images.write_images(folder := tmp_path / "images", 210)
    ours, theirs = next(images.ours(folder, 0)), next(images.bare(folder, 0))
    assert ours.features.values.shape == theirs.shape == (images.BATCH, images.SIDE, images.SIDE, 3)
    assert ours.features.values.std() == pytest.approx(theirs.std(), rel=0.1)
