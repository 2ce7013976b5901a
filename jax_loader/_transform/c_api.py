"""Feeds a batch of files through DALI's C API, in one call without the GIL. Its Python API wants an object for each.

That API is public, but a pipeline made in Python has no handle for it. A handle points at a pointer to the C++
pipeline, which pybind11 hands out. Since that is DALI's private layout, only versions that were tested take this route.
"""

import ctypes
import functools
from pathlib import Path
from typing import Any

import numpy as np

from jax_loader._base.byte_ranges import ByteRanges
from jax_loader._native.library import is_built
from jax_loader._transform.dali import dali
from jax_loader._transform.tensors import Files

_TESTED = ("2.4.0",)
_PYBIND_ABI = b"system_libstdcpp_gxx_abi_1xxx_use_cxx11_abi_1"
_TYPE_INFO = b"St9type_info"  # A capsule does not copy its name.
_UINT8 = 0
_pointer, _int, _text = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p


class _Placement(ctypes.Structure):
    """Zeros mean ordinary host memory."""

    _fields_ = ("device_type", _int), ("device_id", _int), ("pinned", ctypes.c_uint8)


@functools.cache
def _libdali() -> Any:
    loaded = ctypes.CDLL(str(Path(dali.load().__file__).with_name("libdali.so")))
    loaded.daliTensorListCreate.argtypes = _pointer, _Placement
    loaded.daliTensorListAttachSamples.argtypes = _pointer, _int, _int, _int, _text, _pointer, _pointer
    loaded.daliPipelineFeedInput.argtypes = _pointer, _text, _pointer, _text, _int, _pointer
    loaded.daliGetLastErrorMessage.restype = _text
    return loaded


def _check(result: int) -> None:
    if result:
        raise RuntimeError(_libdali().daliGetLastErrorMessage().decode(errors="replace"))


@functools.cache
def is_usable() -> bool:
    if dali.load().__version__ not in _TESTED or not is_built():
        return False
    pipeline = dali.Pipeline(batch_size=1, num_threads=1, device_id=None)
    pipeline.set_outputs(dali.types.Constant(0, device="cpu"))
    pipeline.build()
    return handle_of(pipeline) is not None


def handle_of(pipeline: Any) -> Any:
    """For a built pipeline, while that lives. It is `None` if DALI was built with another pybind11."""
    wrap = ctypes.PYFUNCTYPE(ctypes.py_object, _pointer, _text, _pointer)(("PyCapsule_New", ctypes.pythonapi))
    unwrap = ctypes.PYFUNCTYPE(_pointer, ctypes.py_object, _text)(("PyCapsule_GetPointer", ctypes.pythonapi))
    kind = wrap(_libdali()["_ZTIN4dali8PipelineE"], _TYPE_INFO, None)
    capsule = pipeline._pipe._pybind11_conduit_v1_(_PYBIND_ABI, kind, b"raw_pointer_ephemeral")
    return capsule and ctypes.byref(_pointer(unwrap(capsule, b"N4dali8PipelineE")))


class TensorList:
    """It keeps the files alive. A pipeline that is fed it does not."""

    def __init__(self, files: Files | ByteRanges) -> None:
        self._handle, self._api, self._files = _pointer(), _libdali(), files
        spans = files.spans()
        samples = np.zeros((len(spans), 5), np.int64)  # Each has a rank, a shape, a dtype, a layout and an address.
        samples[:, 0], samples[:, 4] = 1, spans[:, 0]
        samples[:, 1] = spans.ctypes.data + spans.strides[1] + spans.strides[0] * np.arange(len(spans))
        _check(self._api.daliTensorListCreate(ctypes.byref(self._handle), _Placement()))
        _check(
            self._api.daliTensorListAttachSamples(self._handle, len(spans), 1, _UINT8, b"", samples.ctypes.data, None)
        )

    def feed(self, pipeline: Any, name: str) -> None:
        """`pipeline` is from `handle_of`."""
        _check(self._api.daliPipelineFeedInput(pipeline, name.encode(), self._handle, None, 0, None))

    def __del__(self) -> None:
        self._api.daliTensorListDecRef(self._handle, None)
