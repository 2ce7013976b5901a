"""From a field of files or arrays to mono floats at one rate."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_loader._base.columns import Column
from jax_loader._base.conversion import check_present, numbers
from jax_loader._base.errors import BadRecord, FieldError, suspecting
from jax_loader._base.processes import usable_cores
from jax_loader._base.threads import run_all
from jax_loader._sounds.decoding import as_wav, dali_decodes
from jax_loader._sounds.wav import finished_wav
from jax_loader._transform.dali import dali, fn
from jax_loader._transform.presets import field_of
from jax_loader._transform.recording import field_kind, prepared

_RATE_FIELDS = ("sampling_rate", "sample_rate")
_MOST_UPSAMPLING = 64


def waveform(fields: Mapping[str, Any], field: str, rate: int) -> Any:
    """Mono floats at `rate`. Hugging Face has a dict with `array` and `sampling_rate`, or with `bytes`."""
    name = next((it for it in (f"{field}/array", f"{field}/bytes") if it in fields), field)
    node = field_of(fields, name)
    if field_kind(node) == "bytes":
        return fn.decoders.audio(prepared(node, _decodable_files, "bytes"), sample_rate=rate, downmix=True)[0]
    wave, beside = prepared(node, _as_waveforms, "number"), name[: name.rfind("/") + 1]
    stated = [prefix + it for prefix in (beside, "") for it in _RATE_FIELDS if prefix + it in fields]
    if not stated:
        return wave
    own_rate = prepared(fields[stated[0]], functools.partial(_as_rates, rate), "number")
    return fn.audio_resample(wave, in_rate=fn.cast(own_rate, dtype=dali.types.FLOAT), out_rate=rate)


def _decodable_files(name: str, column: Column) -> Column:
    check_present(name, files := list(column))

    def convert(row: int) -> None:
        with suspecting(row):
            files[row] = as_wav(files[row])

    others = []
    for row, data in enumerate(files):
        if dali_decodes(data):
            with suspecting(row):
                files[row] = finished_wav(data)
        else:
            others.append(row)
    run_all(convert, others, usable_cores())
    return files


def _as_rates(target: int, name: str, column: Column) -> Column:
    check_present(name, values := list(column))
    rates = [numbers(name, value) for value in values]
    for row, rate in enumerate(rates):
        if rate.size != 1 or not 1 / _MOST_UPSAMPLING <= rate.item() / target < np.inf:
            with suspecting(row):
                raise BadRecord(f"its {name!r} is {rate}, which cannot be resampled to {target:,} Hz. Give it in Hz")
    return np.array([rate.item() for rate in rates], np.float32)


def _as_waveforms(name: str, column: Column) -> Column:
    check_present(name, values := list(column))
    waves = [numbers(name, value) for value in values]
    if odd := [wave for wave in waves if wave.ndim != 1 or wave.dtype.kind != "f"]:
        raise FieldError(
            f"The field {name!r} holds {odd[0].dtype} of shape {odd[0].shape}. A waveform is one axis of floats, "
            "from -1 to 1. Convert it with .map"
        )
    return [wave.astype(np.float32, copy=False) for wave in waves]
