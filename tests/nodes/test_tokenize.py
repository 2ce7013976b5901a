import json
import pickle

import numpy as np
import pytest
import tokenizers

import jax_loader as jl
from tests.frozen.release_1 import STORED
from tests.support import first_batch

END = 50256
LIMIT = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
PADDING = {"strategy": {"Fixed": 5}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "?"}


@pytest.fixture(scope="module")
def gpt2(shared):
    from huggingface_hub import hf_hub_download

    try:
        return tokenizers.Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"needs GPT-2's tokenizer from Hugging Face: {type(error).__name__}")


CORPORA = {
    "text": lambda shared: jl.read_text(shared / "text/tinyshakespeare"),
    "parquet": lambda shared: jl.read_parquet(list(shared.glob("parquet/c4/*-train-*"))),
    "tfrecord": lambda shared: jl.read_tfrecord(shared / "tfrecord/c4").select("text"),
    "array_record": lambda shared: jl.read_array_record(list(shared.glob("arrayrecord/c4/*-train.*"))).select("text"),
}


@pytest.mark.parametrize("corpus", CORPORA)
def test_real_text_decodes_back_after_caching_and_packing(shared, gpt2, corpus, tmp_path):
    source = CORPORA[corpus](shared)
    rows = first_batch(source.tokenize(gpt2, eos=END).cache(tmp_path).pack(2048))
    tokens = rows["tokens"][rows["segment_ids"] > 0]
    decoder = gpt2 if hasattr(gpt2, "decode") else gpt2.compile()
    decoded = [decoder.decode(ids[:-1].tolist()) for ids in np.split(tokens, np.flatnonzero(tokens == END) + 1)[:-1]]
    assert decoded == [text.decode() if isinstance(text := record["text"], bytes) else text for record in source]


def test_any_function_tokenizes_with_begin_and_end_tokens():
    source = jl.from_sequence([{"line": "hé", "n": 1}, {"line": b"", "n": 2}]).tokenize(
        str.encode, field="line", bos=300, eos=301
    )
    assert [(record["tokens"].tolist(), record["n"]) for record in source] == [
        ([300, 104, 195, 169, 301], 1),
        ([300, 301], 2),
    ]


@pytest.mark.parametrize(("text", "message"), [(None, "null"), (b"\xff", "not valid UTF-8"), (3, "a int")])
def test_what_is_not_text_names_its_record(text, message):
    with pytest.raises(jl.RecordError, match=f"record 1.*{message}"):
        list(jl.from_sequence([{"text": "a"}, {"text": text}]).tokenize(str.encode))


def tokenizer_with(compiled=False, **settings):
    stored = json.loads((STORED / "data/tokenizer.json").read_text())
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(stored | settings))
    return tokenizer.compile() if compiled and hasattr(tokenizer, "compile") else tokenizer


@pytest.mark.parametrize("compiled", [False, True])
def test_stored_truncation_and_padding_are_ignored_and_the_tokenizer_keeps_them(compiled):
    tokenizer = tokenizer_with(compiled, truncation=LIMIT, padding=PADDING)
    before = pickle.dumps(tokenizer)
    source = jl.from_sequence([{"text": text} for text in ("a b a", "a", "a b a b a b", "b b b b")])
    assert first_batch(source.tokenize(tokenizer).pad(6))["tokens_length"].tolist() == [3, 1, 6, 4]
    with source.tokenize(tokenizer, stored_truncation=True).pad(6).compiled(4, prefetch=0) as loader:
        assert loader.step(loader.init())[0]["tokens_length"].tolist() == [3, 1, 3, 3]
        assert loader.stats().truncated == {"tokenize": 2}
    assert pickle.dumps(tokenizer) == before


def test_a_state_fits_the_same_tokenizer_however_it_was_loaded_and_no_other():
    def loader(tokenizer, **options):
        return jl.from_sequence([{"text": "a b"}] * 4).tokenize(tokenizer, **options).pad(4).compiled(2)

    state = loader(tokenizer_with()).init()
    for same in tokenizer_with(compiled=True), tokenizer_with(truncation=LIMIT | {"max_length": 64}):
        loader(same).restore(state)
    swapped = {"type": "WordLevel", "vocab": {"?": 0, "a": 2, "b": 1}, "unk_token": "?"}
    for other in (
        loader(tokenizer_with(model=swapped)),
        loader(tokenizer_with(truncation=LIMIT | {"max_length": 64}), stored_truncation=True),
    ):
        with pytest.raises(jl.StateMismatchError, match="tokenizer"):
            other.restore(state)
    with pytest.raises(jl.StateMismatchError, match="tokenizer"):
        loader(lambda text: text.upper().encode()).restore(loader(lambda text: text.encode()).init())
