"""No file may kill the process. `fuzz/media.py` runs the same search at length."""

import io

import numpy as np
import pytest
import soundfile
from nvidia.dali import fn
from PIL import Image

import jax_loader as jl
from fuzz import media
from jax_loader._transform.runner import Runner
from tests.processes import output_of
from tests.support import encoded, first_batch

PICTURE = np.asarray(Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)).resize((32, 32)))
KNOWN_CRASHES = """
import warnings
from nvidia.dali import fn
import jax_loader as jl, numpy as np
from tests.support import encoded, first_batch
from tests.transform.test_damaged_media import PICTURE

warnings.simplefilter("ignore")
jpeg, bitmap = encoded(PICTURE, "JPEG"), encoded(PICTURE, "BMP")
frame = jpeg.index(b"\\xff\\xc0")
whole = lambda s: {"shape": fn.decoders.image(s["image"]).shape()}
window = lambda s: {"shape": fn.decoders.image_crop(s["image"], crop=(32, 32)).shape()}
for bad, form, transform in [
    (jpeg[:frame] + jpeg[frame + 19 :], bytes, jl.vision.train(32)),
    (jpeg[:frame] + jpeg[frame + 19 :], lambda data: np.frombuffer(data, np.uint8), whole),
    (jpeg[: frame + 4] + b"\\x77" + jpeg[frame + 5 :], bytes, whole),  # 119 bits a sample.
    (bitmap[:28] + b"\\x77\\x77" + bitmap[30:], bytes, whole),
    (encoded(PICTURE[:8], "JPEG"), bytes, window),
]:
    for row in range(0, 64, 16):  # It takes a race, which the first rows of each thread's share lose most often.
        source = jl.from_sequence([{"image": form(bad if at == row else jpeg)} for at in range(64)])
        valid = first_batch(source, transform, on_error="mask", threads=4)["valid"]
        assert np.flatnonzero(~valid).tolist() == [row]
"""


def test_files_that_crashed_dalis_decoder_are_masked():
    output_of("-c", KNOWN_CRASHES)


def test_files_damaged_segment_by_segment_are_named_or_decoded(tmp_path):
    for kind in "JPEG", "PNG", "WEBP", "TIFF", "BMP":
        (tmp_path / f"a.{'jpg' if kind == 'JPEG' else kind.lower()}").write_bytes(encoded(PICTURE, kind))
    for kind in "wav", "flac", "ogg":
        soundfile.write(tmp_path / f"a.{kind}", np.sin(np.arange(4000)), 8000)
    named, failures = media.run([tmp_path], seed=0, files=240)
    assert not failures
    assert 60 < named < 240


def test_a_sound_that_declares_days_of_samples_is_refused():
    soundfile.write(file := io.BytesIO(), np.zeros(100), 8000, format="FLAC")
    data = file.getvalue()[:21] + b"\xff" * 5 + file.getvalue()[26:]
    with pytest.raises(jl.RecordError, match=r"limits.audio_samples"):
        first_batch(jl.from_sequence([{"audio": data}]), lambda s: {"audio": fn.decoders.audio(s["audio"])[0]})


@pytest.mark.filterwarnings("ignore:Masked a bad record")
@pytest.mark.parametrize(("damage", "builds"), [(b"\xff\xc0", 1), (b"\xff\xdb", 3)])
def test_one_bad_jpeg_costs_few_pipelines(damage, builds, monkeypatch):
    """Without a frame header it fails the screening. Without a quantisation table, the decoder names its row."""
    built, build = [], Runner._build
    monkeypatch.setattr(Runner, "_build", lambda self: built.append(self._graph.names) or build(self))
    jpeg = encoded(PICTURE, "JPEG")
    source = jl.from_sequence([{"image": jpeg.replace(damage, b"\xff\xe5") if at == 99 else jpeg} for at in range(256)])
    graph = jl.vision.train(8).__call__  # As on a GPU, where DALI decodes every file.
    valid = first_batch(source, graph, on_error="mask", prefetch=0)["valid"]
    assert np.flatnonzero(~valid).tolist() == [99]
    assert sum("image" in names for names in built) == builds


def test_small_runs_give_the_rows_of_large_ones():
    def batch(kind):
        records = [{"image": encoded(np.roll(PICTURE, at, 0), kind), "n": at} for at in range(70)]
        return first_batch(jl.from_sequence(records), jl.vision.train(16, dtype="uint8"))

    np.testing.assert_equal(batch("BMP"), batch("PNG"))
