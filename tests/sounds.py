"""Compressed sound, written with PyAV."""

import io

import av
import numpy as np


def compressed(wave, codec, container, rate=44100, **options):
    with av.open(file := io.BytesIO(), "w", container, options) as output:
        stream = output.add_stream(codec, rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.float32([wave, wave / 2]), "fltp", "stereo")
        frame.sample_rate = rate
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
