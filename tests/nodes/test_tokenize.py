import json

import numpy as np
import pytest
import tokenizers

import jax_loader as jl
from tests.frozen.release_1 import STORED
from tests.support import first_batch

END = 50256


@pytest.fixture(scope="module")
def gpt2(shared):
    from huggingface_hub import hf_hub_download

    try:
        return tokenizers.Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"needs GPT-2's tokenizer from Hugging Face: {type(error).__name__}")


CORPORA = {
    "text": lambda shared: jl.read_text(shared / "text/tinyshakespeare"),
    "parquet": lambda shared: jl.read_parquet(shared / "parquet/c4"),
    "tfrecord": lambda shared: jl.read_tfrecord(shared / "tfrecord/c4").select("text"),
    "array_record": lambda shared: jl.read_array_record(shared / "arrayrecord/c4").select("text"),
}


@pytest.mark.parametrize("corpus", CORPORA)
@pytest.mark.filterwarnings("ignore:.* holds several splits")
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


@pytest.mark.parametrize("compiled", [False, True])
def test_stored_truncation_warns_once_when_it_cuts(compiled):
    settings = json.loads((STORED / "data/tokenizer.json").read_text())
    settings["truncation"] = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
    tokenizer = tokenizer.compile() if compiled and hasattr(tokenizer, "compile") else tokenizer
    source = jl.from_sequence([{"text": text} for text in ("a b a", "a", "a b a b a b", "b b b b")]).tokenize(tokenizer)
    loader = source.pad(6).compiled(1, prefetch=0)
    *_, (_, state) = loader.iterate(loader.init(), 2)
    with pytest.warns(UserWarning, match=r"cut record 2 of .* to 3 tokens.*truncation = None") as caught:
        assert [batch["tokens_length"].item() for batch, _ in loader.iterate(state, 2)] == [3, 3]
    assert len(caught) == 1
