from functools import partial

import pytest

import jax_loader as jl
from examples import nvidia_recipes
from tests.support import write_photos


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 7)


def test_resnet50_conforms(folder):
    jl.testing.check_source(jl.read_images(folder).shuffle(), transform=partial(nvidia_recipes.resnet50, side=16))


def test_efficientnet_conforms(folder):
    """AutoAugment is slow to trace, and an endless source has only one `last_batch`."""
    endless = jl.read_images(folder).sample(balance="label")
    jl.testing.check_source(endless, transform=partial(nvidia_recipes.efficientnet, side=16), batch_size=16, steps=2)


def test_the_command(folder, capsys):
    nvidia_recipes.main(folder, "resnet50", 2, check=False)
    assert "float32[2, 224, 224, 3]" in capsys.readouterr().out
