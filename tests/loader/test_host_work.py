import pickle

import numpy as np

import jax_loader as jl
from jax_loader._base.processes import process_pool
from tests.support import write_photos


def test_another_process_makes_any_rows_of_the_batch_from_a_place_alone(tmp_path):
    write_photos(tmp_path, 12)
    source = jl.read_images(tmp_path).shuffle().random_map(lambda record, rng: {**record, "noise": rng.random()})
    loader = source.compiled(8, transform=jl.vision.train(16))
    _, state = loader.step(loader.init(3))
    batch, _ = loader.step(state)
    work, (place, _) = loader._compiled.opened().delivery.work, loader._compiled.place_of(state)
    rows = np.array([1, 2, 5, 7])
    with process_pool(1) as pool:
        elsewhere = pool.submit(work, place, rows).result()
    for made in work(place, rows), pickle.loads(pickle.dumps(work))(place, rows), elsewhere:
        assert np.concatenate([piece.rows for piece in made.pieces]).tolist() == rows.tolist()
        for own, arrays in made.pieces:
            assert {type(array) for array in arrays.values()} == {np.ndarray}
            assert arrays.keys() == batch.keys()
            for name, array in arrays.items():
                np.testing.assert_array_equal(array, np.asarray(batch[name])[own])
