"""Images in conversations: their placeholders and patches, alone, packed and padded."""

import base64
import json
import pickle
import re

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import jax_loader as jl
from jax_loader.vision._patching import patcher
from tests import chats, image_chats
from tests.chats import says, user
from tests.image_chats import CLOSE, OPEN, PIC, SPECIAL, conversation, picture, small_conversations
from tests.support import assert_same, encoded, first_batch, run

PATCHES = jl.vision.patches(4, max_patches=9, dtype="uint8")
WIDE, TALL = picture(4, 12), picture(8, 4)
FILES = [encoded(WIDE), encoded(TALL)]
TEXT = "<go>u:<open><pic><pic><pic><close>What is it?<open><pic><pic><close><eos><go>a:A picture.<eos>"
BUDGETS = {"tokens": 128, "patches": 24}


@pytest.fixture
def model(tmp_path):
    return image_chats.write_model(tmp_path / "model")


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one with each image that is decoded."""
    images, resized = [], patcher.resized
    monkeypatch.setattr(patcher, "resized", lambda image, *rest: images.append(image) or resized(image, *rest))
    return images


def chatted(records, model, patches=PATCHES, **options):
    return jl.from_sequence(records).chat(model, patches=patches, **options)


def squares(pixels):
    height, width = pixels.shape[:2]
    return [pixels[y : y + 4, x : x + 4].ravel() for y in range(0, height, 4) for x in range(0, width, 4)]


def segments(row):
    """The conversations of a packed row."""
    prefixes = {"tokens": "tokens_" * ("tokens_segment_ids" in row), "patches": "patches_", "grid": "grid_"}
    ids = {name: row[f"{it}segment_ids"] for name, it in (prefixes | {"loss_mask": prefixes["tokens"]}).items()}
    return [{name: row[name][own == at] for name, own in ids.items()} for at in range(1, ids["tokens"].max() + 1)]


def test_a_real_template_and_real_photos_equal_the_processor_of_transformers(shared):
    """The digests are printed by `python -m benchmarks --only chat_images_reference`."""
    model, patches = chats.folder_or_skip(image_chats.MODEL), jl.vision.patches(**image_chats.QWEN)
    records = list(chatted(image_chats.sample_conversations(shared), model, patches))
    expected = {"tokens": 1496310981, "loss_mask": 3696188723, "grid": 3197440720, "patches": 2523072844}
    assert image_chats.digests(records, image_chats.QWEN) == expected


def marked(text):
    return [user(text), says("A picture.")]


def inline(key, first, second):
    parts = [{"type": key, key: first}, {"type": "text", "text": "What is it?"}, {"type": key, key: second}]
    return marked(parts)


URLS = [{"url": "data:image/png;base64," + base64.b64encode(it).decode()} for it in FILES]
SHAREGPT = [{"from": "human", "value": "<image>What is it?<image>"}, {"from": "gpt", "value": "A picture."}]
LAYOUTS = {
    "parts": conversation(FILES),
    "marks": {"messages": marked("<image>What is it?<image>"), "images": FILES},
    "llava": {"conversations": SHAREGPT, "image": FILES},
    "arrays": conversation([WIDE, TALL]),
    "pillow": conversation([Image.fromarray(WIDE), Image.fromarray(TALL).convert("RGBA")]),
    "undecoded hub column": conversation([{"bytes": it, "path": None} for it in FILES]),
    "bytes in parts": {"messages": inline("image", *FILES)},
    "names in parts": {"messages": inline("image", "wide.png", "tall.png"), "images": FILES},
    "data urls": {"messages": inline("image_url", *URLS)},
}


def check_example(record):
    assert chats.spelled(record["tokens"], SPECIAL) == TEXT
    assert chats.spelled(record["tokens"][record["loss_mask"]], SPECIAL) == "A picture.<eos>"
    assert record["grid"].tolist() == [[1, 3], [2, 1]]
    assert type(record["patches"]) is np.ndarray
    np.testing.assert_array_equal(record["patches"], squares(WIDE) + squares(TALL))
    assert list(record) == ["tokens", "loss_mask", "patches", "grid"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_a_placeholder_for_each_patch(layout, model):
    check_example(chatted([LAYOUTS[layout]], model)[0])


def test_images_come_from_paths_and_from_a_hub_column(model, tmp_path):
    for name, data in zip("ab", FILES, strict=True):
        (tmp_path / f"{name}.png").write_bytes(data)
    lines = [conversation(["a.png", "b.png"]), conversation([]), {"messages": marked("No column")}]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    rows = [conversation([{"bytes": it, "path": "x.png"} for it in own]) for own in (FILES, [])]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "chats.parquet")
    for source in (
        jl.read_manifest(tmp_path / "chats.jsonl", files="images"),
        jl.read_parquet(tmp_path / "chats.parquet"),
    ):
        first, *others = source.chat(model, images="images", patches=PATCHES)
        check_example(first)
        assert {(it["patches"].shape, it["grid"].shape) for it in others} == {((0, 48), (0, 2))}


def test_images_with_no_place_open_the_first_question_and_no_placeholder_carries_loss(model):
    record = chatted([{"messages": marked("So?"), "image": FILES[1]}], model, train_on="all")[0]
    assert chats.spelled(record["tokens"], SPECIAL).startswith("<go>u:<open><pic><pic><close>So?")
    assert record["loss_mask"].tolist() == (record["tokens"] != PIC).tolist()


def test_a_prompt_keeps_only_its_own_images(model):
    record = {"messages": [user("<image>Draw"), says("<image>")], "images": FILES}
    found = chatted([record], model, prompt_only=True)[0]
    assert chats.spelled(found["tokens"], SPECIAL) == "<go>u:<open><pic><pic><pic><close>Draw<eos><go>a:"
    assert found["grid"].tolist() == [[1, 3]]


def test_a_template_for_text_takes_a_named_token(tmp_path):
    model = image_chats.write_model(tmp_path, "{% for m in messages %}<go>{{ m.content }}<eos>{% endfor %}")
    with pytest.raises(ValueError, match="Pass image_token="):
        chatted([LAYOUTS["parts"]], model)
    record = chatted([LAYOUTS["parts"]], model, image_token="<pic>")[0]
    assert (
        chats.spelled(record["tokens"], SPECIAL) == "<go><pic><pic><pic>What is it?<pic><pic><eos><go>A picture.<eos>"
    )


def test_a_template_that_leaves_the_placeholder_to_a_processor_is_refused(tmp_path):
    model = image_chats.write_model(tmp_path, image_chats.TEMPLATE.replace("<pic><close>", ""), image_token="<pic>")
    with pytest.raises(ValueError, match="writes <open> for an image, but the model's image token is <pic>"):
        chatted([LAYOUTS["parts"]], model)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (conversation(FILES) | {"images": FILES[:1]}, "places for 2 images, and it has 1"),
        (conversation(FILES[:1]) | {"images": FILES}, "places for 1 images, and it has 2"),
        ({"messages": marked("<image>")}, "places for 1 images, and it has 0"),
        ({"messages": inline("image", *FILES), "images": FILES}, "places for 2 images, and it has 4"),
        ({"messages": marked("What is <pic>?")}, "its text holds that token too"),
        (conversation([None]), "image is missing or null"),
        (conversation([b"<html>"]), "not a JPEG"),
        (conversation([encoded(picture(64, 64))[:500]]), "PNG image is damaged"),
    ],
)
def test_a_bad_conversation_is_named(record, message, model):
    with pytest.raises(jl.RecordError, match=f"record 1.*{message}"):
        chatted([LAYOUTS["parts"], record], model)[1]


def test_images_need_patches_and_files_need_a_reader(model):
    with pytest.raises(jl.RecordError, match=re.escape("patches=jl.vision.patches(...)")):
        jl.from_sequence([LAYOUTS["parts"]]).chat(model)[0]
    with pytest.raises(TypeError, match=re.escape("patches=jl.vision.patches(...)")):
        jl.from_sequence([LAYOUTS["parts"]]).chat(model, images="images")
    with pytest.raises(ValueError, match=re.escape("read_manifest(files=)")):
        chatted([conversation(["photo.png"])], model)[0]


@pytest.mark.parametrize("length", [BUDGETS, BUDGETS | {"grid": 4}, 128])
def test_packed_rows_hold_each_conversation_whole_with_its_name(length, model):
    source = chatted(small_conversations(20), model)
    alone = {it.pop("name"): it for it in source}
    with source.shuffle().pack(length, value=7).compiled(2, host=["name"], last_batch="partial") as loader:
        for batch, _ in loader.epoch(loader.init()):
            for row in (
                {name: it[at] for name, it in jax.device_get(batch).items()} for at in range(len(batch["name"]))
            ):
                for name, found in zip(row["name"], segments(row), strict=True):
                    assert_same(found, alone.pop(name))
                assert row["loss_mask"].sum() == sum(it["loss_mask"].sum() for it in segments(row))
                assert not row["grid"][row["grid_segment_ids"] == 0].any()
    assert not alone


def test_planning_decodes_nothing(model, decoded):
    source = chatted(small_conversations(200), model).select("tokens", "patches", "grid")
    with source.shuffle().pack(BUDGETS).compiled(2, prefetch=0) as loader:
        _, state = loader.step(loader.init())
        decoded.clear()
        batch, _ = loader.step(loader.seek(state, step=30))
    assert len(decoded) == np.count_nonzero(batch["grid"][..., 0]) > 0
    decoded.clear()
    assert len(first_batch(source.pack(BUDGETS).select("tokens"))["tokens"]) > 30
    assert not decoded


def test_an_image_that_is_damaged_past_its_header_costs_only_its_row(model):
    records = small_conversations(12)
    records[5]["images"] = [encoded(picture(64, 64))[:500]]
    rows = chatted(records, model).pack(BUDGETS, max_segments=2)
    with pytest.raises(jl.RecordError, match=r"record 5.*damaged"):
        first_batch(rows, host=["name"])
    with pytest.warns(UserWarning, match="Masked"):
        assert (~first_batch(rows, host=["name"], on_error="mask")["valid"]).sum() == 1


def check_cut(found, whole, widths, left=False):
    """It is the longest start, or end, that fits and has whole images."""
    step = -1 if left else 1
    for name, own in found.items():
        np.testing.assert_array_equal(own[::step], whole[name][::step][: len(own)], err_msg=name)
    tokens, sizes = found["tokens"], whole["grid"][::step].prod(1)
    assert len(tokens) == len(found["loss_mask"])
    assert (tokens == PIC).sum() == len(found["patches"]) == found["grid"].prod(1).sum()
    count = len(found["grid"])
    assert (tokens == OPEN).sum() == (tokens == CLOSE).sum() == count
    if len(tokens) < min(widths["tokens"], len(whole["tokens"])):
        assert whole["tokens"][::step][len(tokens)] == (CLOSE if left else OPEN)
        needs = {"tokens": len(tokens) + sizes[count] + 2, "patches": sizes[: count + 1].sum(), "grid": count + 1}
        assert any(needs[name] > width for name, width in widths.items())


@pytest.mark.parametrize("seed", range(12))
def test_truncation_never_parts_placeholders_and_patches(seed, model):
    source = chatted(small_conversations(12), model)
    wholes = {it.pop("name"): it for it in source}
    sizes = np.random.default_rng(seed).integers([4, 1, 1], [60, 20, 4]).tolist()
    widths = dict(zip(["tokens", "patches", "grid"], sizes, strict=True))
    rows = source.pack(widths, overlong="truncate")
    found = {name: it for row in rows for name, it in zip(row["name"], segments(row), strict=True)}
    for name, whole in wholes.items():
        check_cut(found[name], whole, widths)
    assert [it["tokens_segment_ids"].tolist() for it in rows.select("tokens_segment_ids")] == [
        it["tokens_segment_ids"].tolist() for it in rows
    ]
    for side, step in ("right", 1), ("left", -1):
        for row in source.pad(widths, truncate=True, side=side):
            own = {name: row[name][::step][: row[f"{name}_length"]][::step] for name in wholes[row["name"]]}
            check_cut(own, wholes[row["name"]], widths, side == "left")


def test_one_length_pads_everything_and_a_later_pad_cannot_cut_images(model):
    merged = jl.vision.patches(2, merge=2, max_patches=36)
    source = chatted([LAYOUTS["parts"]], model, merged).rename({"patches": "pixel_values"})
    shapes = {name: it.shape for name, it in source.pad(20, truncate=True)[0].items() if it.ndim}
    assert shapes == {"tokens": (20,), "loss_mask": (20,), "pixel_values": (80, 12), "grid": (20, 2)}
    first = source.pad(20, fields=["tokens", "loss_mask"], truncate=True)
    assert first.pad(16, fields="pixel_values")[0]["pixel_values_length"] == 12
    with pytest.raises(jl.RecordError, match="'tokens' is padded already"):
        first.pad(8, fields="pixel_values", truncate=True)[0]


def test_truncation_is_refused_where_the_placeholders_are_not_known(model):
    source, budgets = chatted([LAYOUTS["parts"]] * 2, model), {"tokens": 6, "patches": 8, "grid": 2}
    renamed = source.map(lambda it: {"tokens": it["tokens"], "pixels": it["patches"]})
    for rows in (
        jl.from_sequence(list(source)).pack(budgets, overlong="truncate"),
        renamed.pack({"tokens": 6, "pixels": 8}, overlong="truncate"),
    ):
        with pytest.raises(ValueError, match="could separate the images"):
            rows[0]
    with pytest.raises(jl.RecordError, match="can be cut only beside the tokens and the grid"):
        source.select("tokens", "patches").pack(6, overlong="truncate")[0]
    with pytest.raises(ValueError, match="With images or several budgets a record stays whole"):
        source.pack(6, overlong="split")


def test_other_steps_between_chat_and_pack_change_nothing(model, tmp_path):
    source, budgets = (
        chatted(small_conversations(10), model).select("tokens", "patches", "grid"),
        {"tokens": 40, "patches": 8},
    )
    expected = first_batch(source.pack(budgets, overlong="truncate"))
    for other in (
        source.map(lambda it: it | {"patches": it["patches"] + 0}),
        source.filter(lambda it: it["patches"].ndim == 2),
        source.cache(tmp_path / "cache"),
        jl.read_cache(tmp_path / "cache"),
        source.cache(memory=1 << 20),
        jl.concat([source[:4], source[4:]]),
        pickle.loads(pickle.dumps(source)),
    ):
        assert_same(first_batch(other.pack(budgets, overlong="truncate")), expected)


def test_host_fields_and_statistics_get_real_patches(model):
    source, expected = chatted([LAYOUTS["parts"]], model), np.array(squares(WIDE) + squares(TALL))
    with source.select("patches").compiled(1, host=["patches"]) as loader:
        assert type(loader.step(loader.init())[0]["patches"][0]) is np.ndarray
    np.testing.assert_allclose(source.statistics("patches")["patches"]["mean"], expected.mean(0), rtol=1e-5)


def test_workers_give_the_same_rows_and_a_state_knows_the_patch_counts(model):
    def rows(**options):
        source = chatted(small_conversations(30), model, jl.vision.patches(4, **options))
        return source.select("tokens", "loss_mask", "patches", "grid").shuffle().pack(BUDGETS, targets=True)

    with rows(max_patches=9).compiled(2) as here, rows(max_patches=9).compiled(2, workers=1) as there:
        assert_same(run(there, there.init(), 3)[0], run(here, state := here.init(), 3)[0])
    rows(max_patches=9, mean=0.5).compiled(2).restore(state)
    with pytest.raises(jl.StateMismatchError):
        rows(max_patches=4).compiled(2).restore(state)


def test_packed_image_conversations_keep_every_guarantee(model):
    source = chatted(small_conversations(14), model).select("tokens", "loss_mask", "patches", "grid")
    jl.testing.check_source(source.shuffle().pack({"tokens": 48, "patches": 12}, overlong="truncate", window=6))
