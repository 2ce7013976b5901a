"""The presets' GPU graphs, checked against DALI's schemas where there is no GPU, and run where there is one."""

import pytest
from nvidia.dali import Pipeline, fn

import jax_loader as jl
from jax_loader._transform import keying
from jax_loader._transform.tracing import trace

AUGMENTS = ["rand_augment", "trivial_augment", "color_jitter", "grayscale", "blur", "erase"]
PRESETS = {
    **{f"train {dtype}": jl.vision.train(32, dtype=dtype) for dtype in ("uint8", "float32", "float16", "bfloat16")},
    **{f"train {augment}": jl.vision.train(32, augment=augment) for augment in AUGMENTS},
    "eval": jl.vision.eval(32),
    "views": jl.vision.views(32),
    "solarize": jl.vision.train(32, augment="solarize"),
    **{
        f"compose, {fit}": jl.vision.compose(
            image=jl.vision.segmentation(32, fit=fit),
            scene=jl.vision.detection(32, fit=fit),
            views=jl.vision.views(32, fit=fit),
            whole=jl.vision.eval(32, fit=fit),
        )
        for fit in ("crop", "pad")
    },
    **{
        f"{name} train={train}": preset(32, train=train)
        for train in (True, False)
        for name, preset in {
            "detection": jl.vision.detection,
            "segmentation": jl.vision.segmentation,
            "video": lambda size, train: jl.vision.video(4, size, train=train),
            "log_mel": jl.audio.log_mel,
        }.items()
    },
}


def validated(transform, kind):
    fields = {"image": kind, "mask": kind, "audio": kind, "video": "bytes", "boxes": "number", "labels": "number"}
    graph = trace(transform, fields, on_gpu=True)
    for operator in graph.operators:
        schema, device, name = keying.schema_of(operator), keying.device_of(operator), keying.display_name(operator)
        assert device in schema.GetSupportedBackends(), name
        inputs = keying.inputs_of(operator)
        regular = operator.spec.NumRegularInput()
        assert schema.MinNumInput() <= regular <= schema.MaxNumInput(), name
        for at, node in enumerate(inputs[:regular]):
            assert schema.GetInputDevice(at, node.device, device) in (node.device, "mixed", None), (name, at)
            assert device != "mixed" or node.device == "cpu", name
        assert all(node.device == "cpu" for node in inputs[regular:]), name
        assert schema.HasRandomStateArg() == any(
            node.name in graph.random_states.values() for node in inputs[regular:]
        ), name
    pipeline = Pipeline(batch_size=4, num_threads=1, device_id=None, exec_dynamic=True)
    pipeline.set_outputs(*graph.computed.values())
    assert pipeline.serialize()
    return graph


@pytest.mark.parametrize("kind", ["bytes", "number"])
@pytest.mark.parametrize("name", PRESETS)
def test_every_operator_of_a_presets_gpu_graph_is_valid(name, kind):
    graph = validated(PRESETS[name], kind)
    heavy = [node.device for field, node in graph.computed.items() if field in ("image", "mask", "audio", "video")]
    assert set(heavy) == {"gpu"}


def test_a_cpu_only_operator_on_the_gpu_is_caught():
    with pytest.raises((ValueError, RuntimeError), match=r"peek_image_shape|PeekImageShape"):
        validated(lambda s: {"shape": fn.peek_image_shape(s["image"].gpu())}, "bytes")


def shares(transform, **options):
    graph = trace(transform, {"image": "bytes"}, on_gpu=True, **options)
    return [keying.argument(op, "hw_decoder_load") for op in graph.operators if keying.device_of(op) == "mixed"]


@pytest.mark.parametrize(
    "transform",
    [
        PRESETS["train uint8"],
        PRESETS["eval"],
        lambda s: {"image": fn.decoders.image_crop(s["image"], device="mixed", crop=(8, 8))},
    ],
)
def test_no_decoder_shares_a_batch_with_the_hardware_unless_asked(transform):
    assert [float(share) for share in shares(transform)] == [0]
    assert shares(transform, hardware_decoding=True) == [None]
    assert [float(share) for share in shares(transform, hardware_decoding="exact")] == [1]


def test_presets_that_share_a_field_share_its_decoder():
    assert len(shares(jl.vision.compose(a=jl.vision.train(8), b=jl.vision.views(8), c=jl.vision.eval(8)))) == 1


def test_a_share_that_the_user_wrote_needs_consent():
    def transform(s):
        return {"image": fn.decoders.image(s["image"], device="mixed", hw_decoder_load=0.5)}

    with pytest.raises(ValueError, match=r"fn.decoders.image: it has hw_decoder_load=0.5.*hardware_decoding=True"):
        shares(transform)
    assert list(map(float, shares(transform, hardware_decoding=True))) == [0.5]
