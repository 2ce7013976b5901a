import numpy as np
import pytest

import jax_loader as jl
from tests.support import assert_same, first_batch, run, write_photos


@pytest.mark.parametrize(("budget", "reread"), [(10**6, 0), (60_000, 6), (1, 10)])
def test_the_budget_decides_the_work_and_never_the_result(budget, reread, tmp_path):
    photos, reads = jl.read_images(write_photos(tmp_path, 10, size=(128, 128))), []
    source = photos.map(lambda record: reads.append(1) or record).cache(memory=budget, max_side=64)
    loader = source.shuffle().compiled(5, transform=jl.vision.train(16), prefetch=0)
    rows, state = run(loader, loader.init(), 2)
    reads.clear()
    run(loader, state, 2)
    assert len(reads) == reread
    assert_same(rows, first_batch(photos.cache(memory=10**9, max_side=64).shuffle(), jl.vision.train(16)))


def test_it_gives_the_pixels_that_dali_decodes_and_conforms(tmp_path):
    photos, preset = jl.read_images(write_photos(tmp_path, 5)), jl.vision.eval(32, dtype="uint8")
    decoded = photos.cache(memory=10**6)
    assert decoded[0]["image"].shape == (48, 64, 3)
    assert np.abs(first_batch(decoded, preset)["image"].astype(int) - first_batch(photos, preset)["image"]).mean() < 3
    jl.testing.check_source(decoded.shuffle(), transform=jl.vision.train(16), steps=3)


def test_a_substitute_is_not_kept_in_a_bad_records_place(tmp_path):
    (write_photos(tmp_path, 4) / "dog/0001.jpg").write_bytes(b"")
    source = jl.read_images(tmp_path).cache(memory=10**6)
    with pytest.warns(UserWarning, match="dog/0001.jpg"):
        first_batch(source, jl.vision.eval(8), on_error="replace")
    with pytest.raises(jl.RecordError, match=r"dog/0001\.jpg.*empty"):
        source[2]
