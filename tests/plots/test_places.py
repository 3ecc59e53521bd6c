import jax
import numpy as np
import pytest

import hypdist
from hypdist.manifolds import Hyperboloid, isometry_mappings
from hypdist.plots.places import MEDIAN_RADIUS, Places, on_disk, places
from tests.cases import Case, each, on_mesh


def own_logits(head, v, c):
    """Class k's logit at the point v[k], whose length is its radius."""
    x = hypdist.lift(head, np.float32(v / c**0.5), c=c, max_norm=None)
    return np.diag(head(x, c))


@pytest.mark.parametrize("name", each("hyperboloid-busemann", "fgg"))
def test_a_class_lies_where_its_logit_first_reaches_the_common_level(name):
    with on_mesh((1, 4)):
        case = Case(name, dim=2, classes=9)
        radii, directions, meaning = places(case.head, np.arange(9), case.c)
        if name in ("linear", "cosine"):
            kernel = case.weights["kernel"]
            np.testing.assert_allclose(
                directions, kernel / np.linalg.norm(kernel, axis=1)[:, None], atol=1e-6
            )
            assert np.isinf(radii).all()
            return
        found = own_logits(case.head, radii[:, None] * directions, case.c)
        turn = np.array([[np.cos(0.2), np.sin(0.2)], [-np.sin(0.2), np.cos(0.2)]])
        beside = [own_logits(case.head, radii[:, None] * directions @ way, case.c) for way in (turn, turn.T)]
    inside = (radii > 0) & (radii < 6)
    level = 0 if name == "distance" else float(meaning.split()[-1].rstrip("."))
    assert inside.sum() >= 5 and (np.max(beside, axis=0) < found)[inside].all()
    np.testing.assert_allclose(found[inside], level, atol=0.01, rtol=0.01)
    assert name == "distance" or np.median(radii) == pytest.approx(MEDIAN_RADIUS, rel=1e-4)


def test_at_dim_2_a_point_is_drawn_at_its_coordinates_in_the_ball():
    case = Case("distance", dim=2, classes=9)
    ids = np.array([1, 4, 8])
    points, lost = on_disk(places(case.head, ids, case.c))
    ball = isometry_mappings.hyperboloid_to_poincare(
        Hyperboloid().proj(case.weights["prototypes"], case.c), case.c
    )
    np.testing.assert_allclose(points, case.c**0.5 * jax.device_get(ball)[ids], atol=1e-6)
    assert "exact" in lost and "projected" not in lost


def test_a_projection_keeps_the_radius_and_finds_the_plane_of_the_groups():
    rng, angles = np.random.default_rng(0), np.repeat([0, 2, 4], 400)
    flat = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    noise = rng.normal(size=(1200, 2))
    directions = np.hstack([0.8 * noise / np.linalg.norm(noise, axis=1)[:, None], 0.6 * flat])
    found = Places(rng.uniform(0.5, 4, 1200), directions, "")
    for groups, plane, share in (((), directions[:, :2], "64%"), (list(map(str, angles)), flat, "36%")):
        points, lost = on_disk(found, groups)
        np.testing.assert_allclose(np.linalg.norm(points, axis=1), np.tanh(found.radii / 2))
        drawn, wanted = (x / np.linalg.norm(x, axis=1)[:, None] for x in (points, plane))
        np.testing.assert_allclose(drawn @ drawn.T, wanted @ wanted.T, atol=0.3)
        assert "projected from dim 4" in lost and share in lost
