import io
import struct
from pathlib import Path

import av
import librosa
import numpy as np
import pytest
import soundfile
from nvidia.dali import fn
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jax_loader as jl
from benchmarks.media_datasets import SAMPLED_FRAMES, noise_and_chirps
from jax_loader._sounds.wav import plain_sizes, wav_of
from jax_loader._transform.tracing import trace
from jax_loader.audio._mel import MelPower
from tests.sounds import compressed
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


@pytest.mark.xdist_group("librosa")
def test_noise_agrees_with_librosa():
    rng = np.random.default_rng(0)
    assert_agrees_with_librosa(jl.from_sequence([recording(rng.uniform(-1, 1, n), 16000) for n in (5000, 50000)]))


@pytest.mark.xdist_group("librosa")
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
    ("data", "message"), [(b"ID3\x04" + bytes(99), "not a WAV"), (b"", "empty"), (b"RIFF\0\0", "sound is damaged")]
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


def assert_equals_a_pyav_decode(files):
    plain = []
    for data in files:
        with av.open(io.BytesIO(data)) as container:
            frames = list(container.decode(audio=0))
        wave = np.hstack([frame.to_ndarray() for frame in frames]).T
        soundfile.write(file := io.BytesIO(), wave, frames[0].sample_rate, "FLOAT", format="WAV")
        plain.append(file.getvalue())
    batch = first_batch(jl.from_arrays({"audio": files + plain}), jl.audio.log_mel(520))
    for found in batch.values():
        np.testing.assert_array_equal(*np.split(found, 2))
    return batch


def test_mp3_and_aac_decode():
    kinds = ("mp3", "mp3"), ("aac", "adts"), ("aac", "ipod"), ("aac", "matroska")
    batch = assert_equals_a_pyav_decode([compressed(tone(44100), *kind) for kind in kinds])
    assert set(batch["audio"][:, 20].argmax(1)) == {26}
    assert batch["audio_length"][0] == 51  # The encoder's padding is gone.


def test_real_mp3s_decode(shared):
    batch = assert_equals_a_pyav_decode([(shared / "media" / name).read_bytes() for name in ("1.mp3", "4.mp3")])
    assert batch["audio_length"][:2].tolist() == [404, 501]


def test_damaged_and_endless_aac_is_named(monkeypatch):
    data = compressed(tone(44100), "aac", "ipod")
    with pytest.raises(jl.RecordError, match=r"record 1.*sound is damaged"):
        first_batch(jl.from_arrays({"audio": [data, data[:900] + b"\xff" * 900 + data[1800:]]}), jl.audio.log_mel(5))
    monkeypatch.setattr(jl.limits, "audio_samples", 9000)
    with pytest.raises(jl.RecordError, match="audio_samples"):
        first_batch(jl.from_arrays({"audio": [data]}), jl.audio.log_mel(5))


@pytest.mark.parametrize("mels", [80, 128])
def test_whisper_equals_the_stored_features_of_hugging_face(mels):
    source = jl.from_sequence([{"audio": wave} for wave in noise_and_chirps()])
    batch = first_batch(source, jl.audio.whisper(mels=mels, truncate=True))
    assert batch["audio"].shape == (4, mels, 3000) and batch["audio_length"].tolist() == [1, 101, 2999, 3000]
    with np.load(Path(__file__).with_name("whisper.npz")) as stored:
        np.testing.assert_allclose(batch["audio"][..., SAMPLED_FRAMES], stored[str(mels)], atol=2e-3)


def features(*clips):
    return first_batch(jl.from_sequence([{"audio": clip} for clip in clips]), jl.audio.log_mel(120))


ID3V1, LYRICS = b"TAG" + bytes(125), b"LYRICSBEGINLYR00005la la000024LYRICS200"
COVER = b"APETAGEX" + np.random.default_rng(0).bytes(50_000)


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_padding_and_tags_after_an_mp3_change_nothing(rate):
    data = compressed(tone(rate), "mp3", "mp3", rate)
    batch = features(*(data + end for end in (b"", bytes(3), bytes(5000), LYRICS + ID3V1, COVER)))
    assert set(batch["audio_length"]) == {len(soundfile.read(io.BytesIO(data))[0]) * 100 // rate + 1}
    assert (batch["audio"] == batch["audio"][0]).all()


def test_joined_mp3s_are_played_one_after_another():
    data, bare = (compressed(tone(44100), "mp3", "mp3", id3v2_version=version) for version in "40")
    other_rate = compressed(tone(16000), "mp3", "mp3", 16000)
    batch = features(data + data, data + ID3V1 + data, bare + bare, bare + bytes(99) + bare, data + other_rate)
    last = 51 + len(soundfile.read(io.BytesIO(other_rate))[0]) // 160  # Some encoders add samples at low rates.
    assert batch["audio_length"].tolist() == [101] * 4 + [last] and set(batch["audio"][:, [20, 80]].argmax(2).flat) == {
        26
    }


@pytest.mark.parametrize(
    "spoil", [lambda it: it[:3000], lambda it: it[:3000] + bytes(5000), lambda it: it[:3000] + bytes(999) + it[3999:]]
)
def test_an_mp3_that_has_lost_frames_is_damaged(spoil):
    with pytest.raises(jl.RecordError, match="sound is damaged"):
        features(spoil(compressed(tone(44100), "mp3", "mp3")))


def test_a_recording_that_never_got_its_length_is_read_to_its_end():
    data = recording(np.c_[tone(16000), tone(16000)], 16000)["audio"]
    sizes = (0, 0), (36, 0), (len(data) - 8, 0), (2**32 - 1, 2**32 - 1)
    clips = [b"RIFF" + struct.pack("<I32sI", whole, data[8:40], samples) + data[44:] for whole, samples in sizes]
    flac = recording(tone(16000), 16000, "FLAC")["audio"]
    batch = features(data, *clips, flac[:22] + bytes(4) + flac[26:])
    assert batch["audio_length"].tolist() == [51] * 6 and (batch["audio"][:5] == batch["audio"][0]).all()
    with pytest.raises(jl.RecordError, match="declares no samples"):
        first_batch(jl.from_sequence([{"audio": clips[0]}]), lambda it: {"audio": fn.decoders.audio(it["audio"])[0]})
    with pytest.raises(jl.RecordError, match="declares no samples"):
        features(data[:40] + bytes(4) + b"LIST\4\0\0\0INFO")
    with pytest.raises(jl.RecordError, match="9,956 of its 32,000 bytes"):
        features(data[:10_000])


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (lambda wave, rate: {"audio": wave, "sampling_rate": rate}, "audio"),
        (lambda wave, rate: {"audio": wave, "sample_rate": np.float64(rate)}, "audio"),
        (lambda wave, rate: {"audio": {"array": wave, "sampling_rate": rate, "path": None}}, "audio"),
        (lambda wave, rate: {"audio": {"array": wave, "sampling_rate": rate}}, "audio/array"),
        (lambda wave, rate: {"audio/array": wave, "audio/sampling_rate": rate}, "audio"),
        (lambda wave, rate: {"audio": {"bytes": recording(wave, rate)["audio"], "path": "a.wav"}}, "audio"),
    ],
)
def test_a_waveform_is_resampled_from_the_rate_that_its_record_states(record, field):
    source = jl.from_sequence([record(tone(rate), rate) for rate in (16000, 8000, 44100)])
    batch, expected = first_batch(source, jl.audio.log_mel(120, field=field)), features(tone(16000))["audio"][0, 20]
    assert batch[field + "_length"].tolist() == [51] * 3 and set(batch[field][:, 20].argmax(1)) == {expected.argmax()}
    np.testing.assert_allclose(batch[field][:, 20].max(1), expected.max(), atol=0.05)


def test_a_waveform_that_has_the_right_rate_is_unchanged():
    source = jl.from_sequence([{"audio": wave, "sampling_rate": 16000} for wave in noise_and_chirps()[:2]])
    found, expected = (first_batch(it, jl.audio.whisper())["audio"] for it in (source, source.select("audio")))
    np.testing.assert_allclose(found, expected, atol=1e-3)
    with pytest.raises(jl.RecordError, match="'sampling_rate' is 16, which"):
        first_batch(jl.from_sequence([{"audio": tone(16000), "sampling_rate": 16}]), jl.audio.whisper())


def test_a_clip_is_cut_only_if_that_was_asked_for_and_is_then_counted():
    source = jl.from_sequence([{"audio": tone(16000, seconds)} for seconds in (30, 40, 1)])
    with pytest.raises(jl.RecordError, match=r"record 1 .*40\.00 seconds.*truncate=True"):
        first_batch(source, jl.audio.whisper())
    for preset, cut in (jl.audio.whisper(truncate=True), 1), (jl.audio.log_mel(100), 2):
        with source.compiled(3, transform=preset, prefetch=0) as loader:
            loader.step(loader.init())
            assert sum(loader.stats().truncated.values()) == cut


def test_a_duration_comes_from_the_header():
    wave = tone(44100, 2.5)
    for kind in "WAV", "FLAC", "OGG", "AIFF":
        assert jl.audio.duration(recording(wave, 44100, kind)["audio"]) == 2.5
    mp3, wav = compressed(wave, "mp3", "mp3"), recording(wave, 44100)["audio"]
    others = [compressed(wave, "aac", it) for it in ("adts", "ipod", "matroska")]
    others += [mp3 + bytes(9000), compressed(wave, "mp3", "mp3", write_xing="0"), wav[:40] + bytes(4) + wav[44:]]
    others += [{"bytes": mp3}, {"array": wave, "sampling_rate": 44100}, np.frombuffer(wav, np.uint8)]
    np.testing.assert_allclose(list(map(jl.audio.duration, others)), 2.5, atol=0.06)
    assert jl.audio.duration(mp3 + mp3) == pytest.approx(5, abs=0.12)
    with pytest.raises(ValueError, match="HTML"):
        jl.audio.duration(b"<html>")
    with pytest.raises(TypeError, match="not a str"):
        jl.audio.duration("a.wav")


@pytest.mark.xdist_group("librosa")
def test_a_longer_fourier_transform_agrees_with_librosa():
    wave = np.random.default_rng(0).uniform(-1, 1, 5000).astype(np.float32)
    found = first_batch(jl.from_arrays({"audio": wave[None]}), jl.audio.log_mel(32, fft=512))["audio"][0]
    expected = librosa.feature.melspectrogram(y=wave, sr=16000, n_fft=512, win_length=400, hop_length=160, n_mels=80)
    np.testing.assert_allclose(found, np.log(expected.T), atol=0.02)


@pytest.mark.parametrize("seconds", [0.1, 3])
def test_noise_covers_the_clip_at_the_ratio_that_was_asked_for(seconds):
    hum = 0.01 * np.sin(2 * np.pi * 3000 * np.arange(int(8000 * seconds)) / 8000)
    noise = jl.audio.Noise(jl.from_sequence([recording(hum, 8000)]), snr=(20, 20), probability=0.5)
    clips = jl.from_arrays({"audio": np.tile(tone(16000), (24, 1))})
    found = first_batch(clips, jl.audio.log_mel(60, augment=[noise]))["audio"]
    mixed = tone(16000) + 0.05 * np.sin(2 * np.pi * 3000 * np.arange(8000) / 16000)
    clean, expected = first_batch(jl.from_arrays({"audio": [tone(16000), mixed]}), jl.audio.log_mel(60))["audio"]
    band, is_clean = 40 + expected[20, 40:].argmax(), np.abs(found - clean).max((1, 2)) < 1e-4
    assert 4 < is_clean.sum() < 20 and (found[:, 53:] == clean[53:]).all()
    assert np.abs(found[~is_clean, 2:48, band] - expected[2:48, band]).max() < 0.2


def test_spec_augment_masks_real_frames_with_their_mean():
    clips = jl.from_arrays({"audio": np.random.default_rng(0).uniform(-1, 1, (64, 7900))})
    masks = jl.audio.SpecAugment(frequency_masks=1, frequency_width=5, time_masks=1)
    plain, found = (first_batch(clips, jl.audio.log_mel(60, mels=20, augment=it))["audio"] for it in ([], [masks]))
    changed = found != plain
    bands, frames = changed[:, :50].all(1), changed.all(2)
    np.testing.assert_array_equal(changed[:, :50], bands[:, None] | frames[:, :50, None])
    assert set(bands.sum(1)) == set(range(6)) and set(frames.sum(1)) == set(range(11)) and not changed[:, 50:].any()
    means = np.broadcast_to(plain[:, :50].mean((1, 2), keepdims=True), plain.shape)
    np.testing.assert_allclose(found[changed], means[changed], atol=1e-3)


@pytest.mark.parametrize(
    ("as_files", "options"),
    [
        (True, {}),
        (False, {"fft": 512, "train": True}),
        (False, {"window": 41, "hop": 50, "fft": 84, "mels": 30, "low": 300, "high": 5000}),
        (True, {"window": 1024, "hop": 255, "sample_rate": 22050, "mels": 128, "low": 1200}),
    ],
)
def test_the_c_library_makes_what_dali_makes(options, as_files):
    rng = np.random.default_rng(0)
    waves = [rng.uniform(-0.5, 0.5, length).astype(np.float32) for length in (1, 150, 801, 3000, 4960, 20000)] * 2
    clips = jl.from_sequence([recording(wave, 16000) if as_files else {"audio": wave} for wave in waves])
    noises = [jl.audio.Noise(clips.shuffle(), probability=chance) for chance in (0.5, 1)]
    masks = [jl.audio.SpecAugment(), jl.audio.SpecAugment(frequency_masks=0)]
    preset = jl.audio.log_mel(31, augment=noises + masks, floor=1e-6, **options)

    def in_dali(fields):
        made = preset(fields)
        return made | {"audio": made["audio"] * 1.0}

    expected = first_batch(clips, in_dali)["audio"]
    assert not trace(in_dali, {"audio": "bytes"}, on_gpu=False).on_host
    for transform in preset, lambda fields: preset(fields):
        assert trace(transform, {"audio": "bytes"}, on_gpu=False).on_host
        np.testing.assert_allclose(first_batch(clips, transform)["audio"], expected, atol=5e-3)


@pytest.mark.parametrize("fft", [400, 512])
def test_avx2_gives_the_bits_of_the_plain_code(fft):
    wave, made = np.random.default_rng(0).normal(size=5001).astype(np.float32), np.zeros((2, 35, 80), np.float32)
    for out, plain in zip(made, (False, True), strict=True):
        MelPower(16000, 400, 160, fft, 80, (0, 8000), plain).fill(out, wave, -200)
    assert made[:, :30].all()
    np.testing.assert_array_equal(*made)


def test_a_fourier_transform_with_a_large_prime_factor_is_left_to_dali():
    preset = jl.audio.log_mel(9, window=422)
    assert not trace(preset, {"audio": "bytes"}, on_gpu=False).on_host
    assert first_batch(jl.from_arrays({"audio": tone(16000)[None]}), preset)["audio"][0, 4].argmax() in (25, 26)


def test_a_waveform_from_the_users_own_operators_must_be_mono():
    clips = jl.from_arrays({"audio": np.ones((2, 900), np.float32)})
    with pytest.raises(Exception, match="one axis of floats"):
        first_batch(clips, lambda s: jl.audio.log_mel(5)({"audio": fn.stack(s["audio"], s["audio"], axis=1)}))


@pytest.mark.parametrize(("dtype", "channels"), [(np.int16, 1), (np.int16, 2), (np.float32, 2)])
def test_a_plain_wav_header_is_read_as_libsndfile_reads_it(dtype, channels):
    data = wav_of(np.ones((99, channels), dtype), 8000)
    assert plain_sizes(memoryview(data)) == (99, channels, 8000) and plain_sizes(data[:-2]) is None
    for at, value in np.ndindex(44, 4):
        changed = data[:at] + bytes([(0, 1, 2, 255)[value]]) + data[at + 1 :]
        if found := plain_sizes(changed):
            info = soundfile.info(io.BytesIO(changed))
            assert found == (info.frames, info.channels, info.samplerate)


def test_augmentations_conform():
    sounds = jl.from_arrays({"audio": np.random.default_rng(0).uniform(-1, 1, (5, 2000))}).shuffle()
    augment = [jl.audio.Noise(sounds.shuffle()), jl.audio.SpecAugment()]
    jl.testing.check_source(sounds, transform=jl.audio.log_mel(9, mels=8, train=True, augment=augment), steps=2)
    with pytest.raises(TypeError, match="augment takes"):
        jl.audio.log_mel(9, augment=["noise"])


def test_augmented_features_can_be_traced_for_a_gpu():
    augment = [jl.audio.Noise(jl.from_arrays({"audio": np.ones((1, 9))})), jl.audio.SpecAugment()]
    graph = trace(jl.audio.log_mel(9, augment=augment), {"audio": "bytes"}, on_gpu=True)
    assert graph.computed["audio"].device == "gpu"
