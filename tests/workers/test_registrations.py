"""What a script registers with a library holds in its workers."""

from tests.processes import output_of

LAB = """
from fsspec.implementations.local import LocalFileSystem
class Lab(LocalFileSystem):
    protocol = "lab"
"""
SCRIPT = """
import io, os, fsspec, h5py, hdf5plugin, numcodecs, numpy as np, jax_loader as jl
from lab import Lab
from PIL import Image, ImageFile

class Flat(ImageFile.ImageFile):
    format = "FLAT"
    def _open(self):
        self._size, self._mode = (3, 2), "L"

class Twice(numcodecs.abc.Codec):
    codec_id = "twice"
    encode = decode = lambda self, data, out=None: 2 * data

Image.register_open("FLAT", Flat, lambda start: start.startswith(b"FLAT"))
Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, True
numcodecs.register_codec(Twice)
fsspec.register_implementation("lab", Lab)
fsspec.config.conf["lab"] = {"auto_mkdir": True}
h5py.h5pl.append(folder := os.fsencode(os.getcwd()))

def looked_up(record):
    assert (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES) == (None, True)
    assert Image.open(io.BytesIO(b"FLAT")).size == (3, 2)
    assert numcodecs.get_codec({"id": "twice"}).decode(b"a") == b"aa"
    assert fsspec.filesystem("lab").auto_mkdir
    assert folder in map(h5py.h5pl.get, range(h5py.h5pl.size()))
    return {"x": record["x"][0], "pid": os.getpid()}

with h5py.File("events.h5", "w") as file:
    file.create_dataset("x", data=np.arange(4000).reshape(4, 1000) // 1000, **hdf5plugin.Blosc())
with jl.read_hdf5("events.h5").map(looked_up).compiled(4, workers=1) as loader:
    batch, _ = loader.step(loader.init())
print(batch["x"], os.getpid() in batch["pid"])
"""


def test_filters_plugins_codecs_and_file_systems_reach_the_workers(tmp_path):
    (tmp_path / "lab.py").write_text(LAB)
    assert output_of("-c", SCRIPT, cwd=tmp_path).strip() == "[0 1 2 3] False"
