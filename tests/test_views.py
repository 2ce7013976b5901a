import base64
import io
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
from PIL import Image

import jax_loader as jl
from tests.support import encoded, numbers, write_photos

HOSTILE = "<img src=x onerror=alert(1)>"


class Page(HTMLParser):
    def __init__(self, shown):
        super().__init__()
        self.text, self.images, self.attributes = "", [], set()
        self.feed(shown._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.attributes |= dict(attributes).keys()
        if tag == "img":
            self.images.append(np.asarray(Image.open(io.BytesIO(base64.b64decode(dict(attributes)["src"][22:])))))

    def handle_data(self, data):
        self.text += data + "|"


def test_names_stay_text_in_every_view(tmp_path):
    write_photos(tmp_path / HOSTILE, 2, (HOSTILE, "b"))
    (tmp_path / HOSTILE / "b/0001.jpg").rename(tmp_path / HOSTILE / f"b/{HOSTILE}.jpg")
    source = jl.mix({"<b onclick=1>": jl.read_images(tmp_path / HOSTILE).rename({"label": HOSTILE})})
    loader = source.compiled(2, transform=jl.vision.eval(16))
    state = loader.step(loader.init())[1]
    for shown in source, loader, state, loader.show(state), loader.stats():
        assert Page(shown).attributes <= {"style", "class", "src", "alt"}
        assert "<b onclick=1>" in Page(shown).text
    assert f"b/{HOSTILE}.jpg" in Page(loader.show(state)).text


def test_summaries(tmp_path):
    source = jl.read_images(write_photos(tmp_path)).shuffle()
    loader = source.compiled(5, transform=jl.vision.train(16))
    state = loader.step(loader.init(3))[1]
    assert all(words in Page(source).text for words in ("12 records", "shuffle()", "image (bytes)", "cat, dog, emu"))
    assert "image|(5, 16, 16, 3)|float32" in Page(loader).text
    assert "step 1, seed 3|epoch 0, row 5 of 12" in Page(state).text
    assert "epoch 0, row 5" in Page(jax.tree.map(np.array, state)).text
    assert "LoaderState" in Page(jax.eval_shape(lambda: state)).text
    assert Page(loader.stats()).text.count("bottleneck") == 1
    assert "holds encoded bytes" in Page(source.compiled(5)).text


def test_show_undoes_the_normalisation_and_labels_each_row(tmp_path):
    for name, colour in ("blue", (10, 20, 200)), ("red", (220, 0, 30)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").write_bytes(encoded(np.full((20, 20, 3), colour, np.uint8)))
    loader = jl.read_images(tmp_path).compiled(3, transform=jl.vision.train(16), last_batch="pad")
    page = Page(picture := loader.show(loader.init()))
    assert [image[5, 5].tolist() for image in page.images[:2]] == [[10, 20, 200], [220, 0, 30]]
    assert "0: blue|blue/a.png|1: red|red/a.png|2: not valid|padding" in page.text
    assert picture._repr_html_() == loader.show(loader.init())._repr_html_()
    assert Page(loader.show(loader.init(), rows=np.array([1]))).text.endswith("1 of 3 rows|1: red|red/a.png|")
    picture.save(tmp_path / "batch.png"), picture.save(tmp_path / "batch.html")
    with Image.open(tmp_path / "batch.png") as sheet:
        assert sheet.getpixel((20, 20)) == (10, 20, 200)
    assert picture._repr_html_() in (tmp_path / "batch.html").read_text()
    with pytest.raises(ValueError, match="from 0 to 2"):
        loader.show(loader.init(), rows=[3])


def shown(source, transform=None):
    loader = source.compiled(1, transform=transform)
    return Page(loader.show(loader.init()))


def test_boxes_masks_spectrograms_segments_and_plain_rows():
    black = {"image": np.zeros((40, 40, 3), np.uint8)}
    scene = jl.from_sequence([black | {"boxes": [[0.5, 0.5, 1, 1]], "labels": [0]}])
    (image,) = shown(scene, jl.vision.detection(40, train=False)).images
    assert (image[200, 120].any(), image[200, 180].any(), image[:110].any()) == (True, False, False)
    (image,) = shown(jl.from_sequence([black | {"mask": np.tri(40, dtype=int)}])).images
    assert (image[150, 10].any(), image[10, 150].any()) == (True, False)
    (image,) = shown(jl.from_arrays({"audio": np.sin(np.arange(8000) / 9)[None]}), jl.audio.log_mel(40)).images
    assert image.sum((1, 2)).argmax() > 80  # A low tone, so near the bottom.
    page = shown(jl.from_sequence([{"tokens": [1] * 3}, {"tokens": [2] * 3}]).pack(8))
    assert len(np.unique(page.images[0][0], axis=0)) == 3
    assert "2 segments, 75.0% full|record 0, record 1" in page.text
    assert "0: x=7|record 0" in shown(numbers(2, 7)).text
