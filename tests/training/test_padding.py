import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_np.training.estimators.padding import MAX_SHAPES, StepShape, find_shape, select_shapes
from tests.support import make_random_batch

SIZES = st.tuples(st.integers(0, 500), st.integers(1, 500))


def make_shapes(sizes, signature=()):
    return [StepShape(signature, num_context, num_targets, ()) for num_context, num_targets in sizes]


@given(st.lists(SIZES, min_size=1, max_size=30))
def test_at_most_eight_shapes_cover_every_sample(sizes):
    samples = make_shapes(sizes)
    shapes = select_shapes(samples, min_saving=0)
    assert len(shapes) <= MAX_SHAPES == 8
    for sample in samples:
        shape = find_shape(shapes, sample)
        assert shape.num_context >= sample.num_context
        assert shape.num_targets >= sample.num_targets


def test_shape_is_added_only_if_it_saves_enough():
    samples = make_shapes([(5, 5), (5, 5), (5, 5), (50, 50)])
    assert [shape.sizes for shape in select_shapes(samples, min_saving=0.6)] == [(5, 5), (50, 50)]
    assert [shape.sizes for shape in select_shapes(samples, min_saving=0.7)] == [(50, 50)]


def test_most_frequent_signatures_get_the_shapes():
    samples = [*make_shapes([(1, 1)] * (1 + index), signature=(index,)) for index in range(12)]
    assert {shape.signature for shape in select_shapes(samples, 0)} == {(index,) for index in range(4, 12)}


def test_only_the_points_may_be_padded():
    shape = StepShape.from_batch(make_random_batch())
    assert shape.covers(StepShape.from_batch(make_random_batch(num_context=2, num_targets=3)))
    for other in make_random_batch(num_tasks=2), make_random_batch().to(torch.float32), make_random_batch(y_dim=2):
        assert not shape.covers(StepShape.from_batch(other))
    assert not shape.covers(StepShape.from_batch(make_random_batch(num_context=1, num_targets=1).including_context()))


def test_padding_appends_masked_points_and_never_truncates():
    batch = make_random_batch().including_context()
    padded = batch.pad(6, 20)
    assert padded.x_target.shape == (3, 20, 1)
    assert torch.equal(padded.y_target[padded.target_mask], batch.y_target[batch.target_mask])
    assert torch.equal(padded.x_target[padded.target_in_context], padded.x_context[padded.context_mask])
    with pytest.raises(ValueError, match="expected no fewer points"):
        batch.pad(4, 20)
