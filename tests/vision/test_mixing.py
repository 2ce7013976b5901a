import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_loader as jl

# Every pixel of an image is its label, one-hot, so an image's mean is what its mixed label must be.
SOURCE = jl.from_arrays({"image": np.eye(6)[:, None, None].repeat(12, 1).repeat(10, 2), "label": np.arange(6)})


@pytest.mark.parametrize("preset", [jl.vision.mixup, jl.vision.cutmix])
def test_labels_are_mixed_as_the_pixels_are_and_padding_is_left_out(preset):
    sharding = NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec("data"))
    loader = SOURCE.compiled(8, jax_transform=preset(6, alpha=2.0), last_batch="pad", sharding=sharding)
    first, state = loader.step(loader.init())
    images, labels = np.asarray(first["image"])[:6], np.asarray(first["label"])[:6]
    np.testing.assert_allclose(images.mean((1, 2)), labels, atol=1e-5)
    np.testing.assert_allclose(labels.sum(1), 1, atol=1e-5)
    assert (labels > 0).sum(1).tolist() == [1, 2, 2, 2, 2, 2]
    assert (set(np.unique(images)) == {0, 1}) == (preset is jl.vision.cutmix)
    assert not np.array_equal(loader.step(state)[0]["label"], first["label"])


def test_smoothing_integers_and_a_label_out_of_range():
    batch = {"image": np.array([[0], [200]], np.uint8), "label": np.array([0, 1])}
    mixed = jl.vision.mixup(2, alpha=5, smoothing=0.2)(batch, jax.random.key(0))
    assert mixed["image"].dtype == np.uint8
    np.testing.assert_allclose(mixed["label"][:, 1], 0.1 + 0.8 * mixed["image"][:, 0] / 200, atol=0.003)
    assert np.isnan(jl.vision.mixup(2)(batch | {"label": np.array([0, 2])}, jax.random.key(0))["label"][1]).all()


@pytest.mark.parametrize("preset", [jl.vision.mixup, jl.vision.cutmix])
def test_a_row_never_meets_its_own_copy(preset):
    mix = preset(6, alpha=5.0)
    loader = SOURCE.repeat_each(3).compiled(18, jax_transform=lambda batch, key: mix(batch, key))
    batch, _ = loader.step(loader.init())
    assert ((batch["label"] > 0).sum(1) == 2).all()
    np.testing.assert_allclose(batch["image"].mean((1, 2)), batch["label"], atol=1e-5)


def test_a_batch_of_one_record_cannot_be_mixed():
    with pytest.raises(ValueError, match=r"runs of 3 copies.*batch size to 6, or pass run=1"):
        _ = SOURCE.repeat_each(3).compiled(3, jax_transform=jl.vision.mixup(6)).spec
    assert SOURCE.repeat_each(3).compiled(3, jax_transform=jl.vision.mixup(6, run=1)).spec["label"].shape == (3, 6)
