import io

import librosa
import numpy as np
import pytest
import soundfile
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jax_loader as jl
from tests.support import first_batch, run


def recording(wave, rate, kind="WAV"):
    soundfile.write(file := io.BytesIO(), wave, rate, format=kind)
    return {"audio": file.getvalue()}


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 1000 * np.arange(int(rate * seconds)) / rate)


def assert_agrees_with_librosa(source):
    batch = first_batch(source, jl.audio.log_mel(250, floor=1e-7))
    for record, found, frames in zip(source, batch["audio"], batch["audio_length"], strict=True):
        wave, rate = soundfile.read(io.BytesIO(record["audio"]))
        expected = librosa.feature.melspectrogram(y=wave, sr=rate, n_fft=400, hop_length=160, n_mels=80).T[:250]
        assert frames == len(expected)
        np.testing.assert_allclose(found[:frames], np.log(np.maximum(expected, 1e-7)), atol=0.02)
        np.testing.assert_allclose(found[frames + 2 :], np.log(1e-7), atol=1e-4)


def test_noise_agrees_with_librosa():
    rng = np.random.default_rng(0)
    assert_agrees_with_librosa(jl.from_sequence([recording(rng.uniform(-1, 1, n), 16000) for n in (5000, 50000)]))


def test_speech_agrees_with_librosa(shared):
    assert_agrees_with_librosa(jl.read_audio(shared / "audio/librispeech", classes=[]))


def test_any_rate_format_or_channels_give_the_same_tone():
    files = [
        recording(tone(16000), 16000),
        recording(tone(8000), 8000, "FLAC"),
        recording(np.c_[tone(44100), tone(44100)], 44100),
    ]
    features = first_batch(jl.from_sequence(files), jl.audio.log_mel(40))["audio"][:, 20]
    direct = first_batch(jl.from_arrays({"audio": tone(16000)[None]}), jl.audio.log_mel(40))["audio"][0, 20]
    assert (features.argmax(1) == direct.argmax()).all()
    np.testing.assert_allclose(features.max(1), direct.max(), atol=0.05)


def test_training_cuts_at_random_and_conforms():
    source = jl.from_sequence([recording(np.random.default_rng(at).uniform(-1, 1, 4000), 16000) for at in range(2)])
    loader = source.compiled(6, transform=jl.audio.log_mel(5, train=True))
    assert len(np.unique(run(loader, loader.init(), 1)[0]["audio"], axis=0)) == 6
    jl.testing.check_source(source, transform=jl.audio.log_mel(5, train=True), steps=2)


@pytest.mark.parametrize(
    ("data", "message"), [(b"ID3\x04" + bytes(99), "MP3.*ffmpeg"), (b"", "empty"), (b"RIFF\0\0", "sound is damaged")]
)
def test_what_cannot_be_decoded_is_named(data, message):
    with pytest.raises(jl.RecordError, match=f"record 1.*{message}"):
        first_batch(jl.from_sequence([recording(tone(8000), 8000), {"audio": data}]), jl.audio.log_mel(5))


def test_a_small_model_learns_spoken_digits(shared):
    source = jl.read_audio(shared / "audio/fsdd")
    preset = jl.audio.log_mel(48, sample_rate=8000, mels=20, window=256, hop=128, floor=1e-6)
    features = first_batch(source, preset)["audio"].reshape(300, 12, 4, 20).mean(2).reshape(300, -1)
    loader = source.compiled(300)
    names = [origin.key for origin in loader.origins(loader.init())]
    digits, held_out = np.array([int(name[0]) for name in names]), np.array([name.endswith("_4.wav") for name in names])
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)).fit(
        features[~held_out], digits[~held_out]
    )
    assert model.score(features[held_out], digits[held_out]) > 0.7  # Chance is 0.1.


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "AIFF", "NIST"])
def test_each_format_that_the_manual_lists_decodes(kind):
    batch = first_batch(jl.from_sequence([recording(tone(16000), 16000, kind)]), jl.audio.log_mel(60))
    assert (batch["audio_length"].tolist(), batch["audio"][0, 20].argmax()) == ([51], 26)
