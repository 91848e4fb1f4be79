import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zerotrain.perception.ops.point_search import ball_query, compiled, dispatch, farthest_point_sample, portable

seeds = st.integers(0, 2**16)


def lattice(seed, *shape):
    """Points whose distances are exact in fp32, with many ties and duplicates."""
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 6, shape) / 2).float()


def slow_sample(points, count):
    chosen = [0]
    while len(chosen) < count:
        gaps = [min(np.sum((point - points[i]) ** 2) for i in chosen) for point in points]
        chosen.append(gaps.index(max(gaps)))
    return chosen


def slow_query(points, centre, inner, outer, count):
    distances = np.linalg.norm(points - centre, axis=1)
    hits = [i for i, distance in enumerate(distances) if distance == 0 or inner <= distance < outer] or [0]
    return (hits + hits[:1] * count)[:count]


@pytest.fixture(params=[compiled, portable], ids=["compiled", "portable"], scope="class")
def _each_implementation(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "_implementation", lambda device: request.param)
        yield


@pytest.mark.usefixtures("_each_implementation")
class TestAgainstSlowVersions:
    def test_sampling(self):
        @given(seeds, st.integers(1, 40), st.sampled_from([3, 7]), st.integers(1, 10))
        def check(seed, size, channels, count):
            points = lattice(seed, 2, size, channels)
            expected = [slow_sample(cloud, count) for cloud in points.double().numpy()]
            assert farthest_point_sample(points, count).tolist() == expected

        check()

    def test_ball_query(self):
        @given(
            seeds, st.integers(1, 70), st.sampled_from([(0, 0.5), (0, 1.5), (0.5, 1.0), (1.5, 9)]), st.integers(1, 9)
        )
        def check(seed, size, radii, count):
            points = lattice(seed, 2, size, 3)
            centres = lattice(seed + 1, 2, 5, 3)
            expected = [
                [slow_query(cloud, centre, *radii, count) for centre in around]
                for cloud, around in zip(points.double().numpy(), centres.double().numpy(), strict=True)
            ]
            assert ball_query(points, centres, radii[1], count, radii[0]).tolist() == expected

        check()

    def test_a_shell_far_from_the_origin_holds_its_own_centre(self):
        points = torch.tensor([[[69.3, 39.1, 0.7], [69.31, 39.1, 0.7], [69.6, 39.1, 0.7]]])
        with torch.autocast("cpu"):
            assert ball_query(points, points[:, :1], 0.4, 3, inner_radius=0.2).tolist() == [[[0, 2, 0]]]

    def test_features_that_overflowed_give_valid_indices(self):
        points = lattice(0, 1, 20, 5)
        points[0, 3:9, 4] = torch.tensor([torch.nan, torch.inf] * 3)
        assert set(farthest_point_sample(points, 8)[0].tolist()) <= set(range(20))


def test_the_compiled_and_portable_versions_round_alike():
    points = torch.rand(2, 3, 3000, generator=torch.Generator().manual_seed(0)) * 70
    assert torch.equal(compiled.farthest_point_sample(points, 300), portable.farthest_point_sample(points, 300))
    query = (points, points[..., :200].contiguous(), 3.2**2, 6.4**2, 8)
    assert torch.equal(compiled.ball_query(*query), portable.ball_query(*query))
