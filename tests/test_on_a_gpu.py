"""All that only a GPU can show of DALI's path. `pytest -m gpu` runs it.

Most of it runs on the CPU too, so that a failure on a GPU is not a fault of the test.
"""

import io
import json

import av
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import make_single_device_sharding
from nvidia.dali import fn

import jax_loader as jl
from jax_loader._cli.main import main
from tests.frozen import release_1
from tests.support import assert_same, first_batch, write_photos

CASES = release_1.presets(release_1.STORED / "data")
gpu = pytest.mark.gpu


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=gpu)])
def device(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield jax.devices(request.param)[0]


def clip(codec, pixels="yuv420p"):
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream(codec, 10, width=192, height=160, pix_fmt=pixels)  # NVDEC has a smallest size.
        for number in range(6):
            ramp = np.broadcast_to(np.arange(192, dtype=np.uint8)[:, None] // 2 + 20 * number, (160, 192, 3))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(ramp))))
        container.mux(stream.encode())
    return jl.from_sequence([{"video": file.getvalue(), "n": n} for n in range(3)])


def case(name):
    source, options = CASES[name]()
    return clip("libvpx-vp9") if "video" in name else source, options["transform"]


@pytest.mark.parametrize(
    "name", [name if name == "video, train=True" else pytest.param(name, marks=gpu) for name in CASES]
)
def test_every_preset_conforms(name):
    source, transform = case(name)
    jl.testing.check_source(source.shuffle(), transform=transform, steps=3)


@gpu
@pytest.mark.parametrize("name", CASES)
def test_every_preset_agrees_with_the_cpu(name):
    source, transform = case(name)
    on_gpu, on_cpu = (
        first_batch(source, transform, sharding=make_single_device_sharding(jax.devices(kind)[0]))
        for kind in ("gpu", "cpu")
    )
    for field, expected in on_cpu.items():
        error = np.abs(on_gpu[field].astype(float) - expected).reshape(len(expected), -1).mean(1).max()
        assert error <= (
            6 if expected.dtype == np.uint8 else {"image": 0.1, "audio": 0.05, "mask": 0.5}.get(field, 1e-5)
        )


@pytest.mark.filterwarnings("ignore:.*falls back to CUDA alone")
@pytest.mark.parametrize("route", [{}, {"hardware_decoding": "exact"}, {"transform_on": "host"}], ids=str)
def test_a_users_decoder_is_exact_at_any_batch_size(device, route, tmp_path):
    def transform(s):
        return {"image": fn.resize(fn.decoders.image(s["image"], device=jl.decoder_device()), size=(64, 64))}

    source = jl.read_images(write_photos(tmp_path, 40, size=(320, 240)))
    whole = first_batch(source, transform, **route)["image"]
    for size in 1, 8:
        with source.compiled(size, transform=transform, **route) as loader:
            np.testing.assert_array_equal(
                np.concatenate([batch["image"] for batch, _ in loader.epoch(loader.init())]), whole
            )


@pytest.mark.filterwarnings("ignore:(Masked|Replaced) a bad record")
@pytest.mark.parametrize("marker", [b"\xff\xc0", b"\xff\xdb"])
def test_a_bad_record_under_each_policy(device, marker, tmp_path):
    preset = jl.vision.train(32, dtype="uint8")
    good = first_batch(jl.read_images(write_photos(tmp_path, 48)), preset)["image"]
    file = tmp_path / "cat/0009.jpg"
    file.write_bytes(file.read_bytes().replace(marker, b"\xff\xe5"))
    source, others = jl.read_images(tmp_path), np.arange(48) != 3
    with pytest.raises(jl.RecordError, match=r"cat/0009.jpg"):
        first_batch(source, preset)
    masked, replaced = (first_batch(source, preset, on_error=policy) for policy in ("mask", "replace"))
    np.testing.assert_array_equal(masked["valid"], others)
    for batch in masked, replaced:
        np.testing.assert_array_equal(batch["image"][others], good[others])
    assert replaced["image"][3].any() and not masked["image"][3].any()


def test_a_whole_training_step_donates_its_batch_and_resumes(device, tmp_path):
    def loss(weights, batch):
        logits = jax.nn.log_softmax(batch["image"].mean((1, 2)) @ weights)
        return -jnp.take_along_axis(logits, batch["label"][:, None], 1).mean()

    update = jax.jit(lambda weights, batch: (weights - jax.grad(loss)(weights, batch), batch), donate_argnums=1)
    source = jl.read_images(write_photos(tmp_path)).shuffle()

    def train(weights, state, steps):
        with source.compiled(8, transform=jl.vision.train(32)) as loader:
            state = state or loader.init()
            for _ in range(steps):
                batch, state = loader.step(state)
                assert {(*array.devices(), array.committed) for array in batch.values()} == {(device, True)}
                weights, _ = update(weights, batch)
        return weights, state

    whole, _ = train(jnp.zeros((3, 3)), None, 10)
    np.testing.assert_array_equal(train(*train(jnp.zeros((3, 3)), None, 4), 6)[0], whole)
    assert np.isfinite(whole).all() and whole.any()


@gpu
def test_with_no_sharding_no_field_is_committed(tmp_path):
    with jl.read_images(write_photos(tmp_path)).compiled(4, transform=jl.vision.train(32)) as loader:
        batch, _ = loader.step(loader.init())
    assert {(*array.devices(), array.committed) for array in batch.values()} == {(jax.devices()[0], False)}


@gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_gpu_normalises_bytes_to_the_values_of_the_host(dtype, tmp_path):
    source, preset = jl.read_images(write_photos(tmp_path)), jl.vision.train(32, dtype=dtype)
    expected = first_batch(source, preset, sharding=make_single_device_sharding(jax.devices("cpu")[0]))
    assert_same(first_batch(source, preset, transform_on="host"), expected)


@gpu
def test_h264_decodes():
    assert first_batch(clip("libx264"), jl.vision.video(2, 16, dtype="uint8"))["video"].any()


def test_a_codec_that_no_gpu_has_is_never_masked(device, monkeypatch):
    monkeypatch.setattr("jax_loader.vision._video.runs_on_host", lambda _: False)
    monkeypatch.setattr(
        "jax_loader.vision._video._for_dali", lambda _, *rest, check=jl.vision._video._for_dali: check("mixed", *rest)
    )
    with pytest.raises(jl.LoaderError, match=r"record 0 .* its codec is mjpeg, and on a GPU") as caught:
        first_batch(clip("mjpeg", "yuvj420p"), jl.vision.video(2, 16), on_error="mask")
    assert not isinstance(caught.value, jl.RecordError)


@gpu
def test_doctor_skips_nothing(capsys):
    assert main(["doctor", "--json"]) == 0
    assert {check["status"] for check in json.loads(capsys.readouterr().out)["checks"]} == {"ok"}
