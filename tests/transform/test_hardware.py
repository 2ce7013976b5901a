"""The exact route to the hardware JPEG decoder, as far as a CPU can show it."""

import dataclasses
import types

import numpy as np
import pytest
from nvidia.dali import fn, tensors

import jax_loader as jl
from jax_loader._transform import compiling, hardware, keying
from jax_loader._transform.runner import Runner
from jax_loader._transform.tracing import trace


class _ByPlace(Runner):
    """As a hardware decoder that takes only the first 200 rows of a run, and rounds unlike the other."""

    def run(self, *arguments):
        whole, part = super().run(*arguments)
        rows = [np.array(image) ^ np.uint8(row >= 200) for row, image in enumerate(part)]
        return [whole, tensors.TensorListCPU(list(map(tensors.TensorCPU, rows)))]


@pytest.mark.parametrize(("runner", "share"), [(Runner, 1), (_ByPlace, 0)])
def test_the_hardware_is_used_only_once_it_has_proved_exact(runner, share, monkeypatch, recwarn):
    gpu = types.SimpleNamespace(device_kind="card", local_hardware_id=None)
    monkeypatch.setattr(hardware, "Runner", runner)
    monkeypatch.setattr(hardware, "_verdicts", {})
    monkeypatch.setattr(compiling.jax, "local_devices", lambda backend: [gpu])
    options = {"on_gpu": True, "hardware_decoding": "exact"}
    graph = compiling.compile_transform(jl.vision.train(8), {"image": "bytes"}, None, **options)
    (decoder,) = (op for op in graph.operators if keying.device_of(op) == "mixed")
    assert float(keying.argument(decoder, "hw_decoder_load")) == share == graph.bound_by_first_run
    assert any("falls back to CUDA alone" in str(warning.message) for warning in recwarn) == (not share)


def test_no_run_is_larger_than_its_pipelines_first(monkeypatch):
    graph = trace(lambda s: {"x": s["x"] + 1}, {"x": "number"}, on_gpu=False)
    runner, firsts = Runner(dataclasses.replace(graph, bound_by_first_run=True), 8, 1, None), []
    monkeypatch.setattr(runner, "_build", lambda build=runner._build: firsts.append(size) or build())
    for size in 1, 8, 3, 8, 1:
        assert len(runner.run({graph.feeds[0].name: np.arange(size)}, 0, 0, size)[0]) == size
    assert firsts == [1, 8]


def test_a_decoder_in_a_branch_stays_with_cuda():
    def transform(s):
        image = fn.decoders.image(s["image"], device="mixed")
        if fn.random.coin_flip():
            image = fn.decoders.image(s["other"], device="mixed")
        return {"image": image}

    graph = trace(transform, {"image": "bytes", "other": "bytes"}, on_gpu=True, hardware_decoding="exact")
    decoders = [op for op in graph.operators if keying.device_of(op) == "mixed"]
    assert sorted(float(keying.argument(op, "hw_decoder_load")) for op in decoders) == [0, 1]
