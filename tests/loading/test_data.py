"""Reading data files in varied encodings, dialects and layouts."""

import csv
import io
import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.support import build_mlp
from workbench.loading import tables
from workbench.loading.data import _convert_to_rgb, read_batches
from workbench.loading.sources import AccessPolicy, DataChoice, open_data, open_model

TEXTS = [
    "The café opens at nine, or so they say.",
    'She said "no"; he left at once.',
    "Rain is expected in the west tonight",
    "It cost 3,50 € and was worth every cent.",
]
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
newlines = st.sampled_from(["\n", "\r\n", "\r"])


def read_texts(name, content, column=None):
    return tables.read_texts(name, io.BytesIO(content), column)


@given(
    encoding=encodings,
    newline=newlines,
    has_blank_lines=st.booleans(),
    name=st.sampled_from(["a.txt", "A.TXT"]),
)
def test_text_file_is_read_in_any_encoding_and_newline(encoding, newline, has_blank_lines, name):
    text = (f"  {newline}{newline}" if has_blank_lines else newline).join(
        TEXTS
    ) + newline * has_blank_lines
    assert read_texts(name, text.encode(encoding)) == TEXTS


@pytest.mark.parametrize("separator", ",;\t|")
@given(
    encoding=encodings,
    newline=newlines,
    header=st.sampled_from(["text", " Text ", "SENTENCE", "Kommentar", None]),
    preamble=st.sampled_from([[], [["Survey of March"]], [["Survey", "", ""], []]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    has_blank_lines=st.booleans(),
)
def test_table_dialect_and_header_are_detected(
    separator, encoding, newline, header, preamble, quoting, has_blank_lines
):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerows(preamble + [["id", header, "label"]] * (header is not None))
    for index, text in enumerate(TEXTS):
        writer.writerows([[index, text, "good"]] + [["", "", ""], []] * has_blank_lines)
    assert read_texts("a.csv", stream.getvalue().encode(encoding)) == TEXTS


@pytest.mark.parametrize("header", ["text\n", ""])
def test_single_column_allows_unquoted_commas(header):
    for texts in (TEXTS, ["Well, that was a fine film", "No, I will not go back there"]):
        assert read_texts("a.csv", (header + "\n".join(texts)).encode()) == texts


@given(encoding=encodings, newline=newlines, key=st.sampled_from(["text", "Text", "answer"]))
def test_jsonl_text_key_is_detected(encoding, newline, key):
    lines = [json.dumps({"id": 1, "lang": "en", key: text}, ensure_ascii=False) for text in TEXTS]
    assert read_texts("a.jsonl", (2 * newline).join(lines).encode(encoding)) == TEXTS


def test_ambiguous_table_requires_column():
    table = b"english,german\nthe house is very small,das Haus ist sehr klein\n"
    with pytest.raises(wb.WorkbenchError, match=r"several columns of text.*'english', 'german'"):
        read_texts("a.csv", table)
    assert read_texts("a.csv", table, "German") == ["das Haus ist sehr klein"]


def serialize_to_bytes(save, *args, **kwargs):
    save(stream := io.BytesIO(), *args, **kwargs)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"\n \n", "holds no text"),
        ("a.csv", b"1,2\n3,4\n", "holds no text"),
        ("a.csv", b"id,text\n1,one, and two\n2,three\n", "more cells than columns"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2"),
        ("a.txt", b"PK\x03\x04\0\0\0\x01", "not a text file"),
        ("a.xlsx", b"", "Use one of"),
        ("a.npy", serialize_to_bytes(np.save, np.array([{}])), "Cannot read"),
        ("a.npy", serialize_to_bytes(np.save, np.ones((9, 32)))[:200], "Cannot read"),
        ("a.npz", serialize_to_bytes(np.savez, a=np.ones(2), b=np.ones(3)), "differ in length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_raises_descriptive_error(name, content, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        read_batches(build_mlp(), name, io.BytesIO(content))


def test_npy_is_positional_and_named_npz_is_keyword(tmp_path):
    rows = np.random.default_rng(0).normal(size=(20, 32))
    np.save(tmp_path / "a.npy", rows)
    np.savez(tmp_path / "b.npz", input=rows)
    positional, named = (wb.load_data(build_mlp(), tmp_path / name) for name in ("a.npy", "b.npz"))
    assert torch.cat([x for (x,) in positional]).equal(torch.tensor(rows).float())
    assert named[0]["input"].equal(positional[0][0])


@pytest.mark.hub
def test_image_directory_is_loaded_without_hidden_files(tmp_path):
    from PIL import Image

    for name, mode in (("a.PNG", "RGBA"), ("b.jpg", "L")):
        Image.new(mode, (50, 30)).save(tmp_path / name)
    (tmp_path / "._a.png").write_text("AppleDouble metadata")
    batches = wb.load_data(wb.example("image classifier")[0], tmp_path)
    assert [batch["pixel_values"].shape for batch in batches] == [(1, 3, 224, 224)] * 2


def test_access_policy_restricts_paths_models_and_uploads(tmp_path):
    shared, private = tmp_path / "shared", tmp_path / "private"
    for directory in (shared / "pickled", shared / "linked", private):
        directory.mkdir(parents=True)
    np.save(private / "a.npy", np.ones((2, 2)))
    (shared / "linked/model.safetensors").symlink_to(private / "a.npy")
    (shared / "pickled/pytorch_model.bin").touch()
    access = AccessPolicy(shared)
    loaded_model = open_model("recommender", access)
    for path in ("../private/a.npy", str(private / "a.npy"), "linked/model.safetensors", "linked"):
        for call in (
            lambda: open_data(loaded_model, DataChoice(path=path), access),  # noqa: B023
            lambda: open_model(path, access),  # noqa: B023
        ):
            with pytest.raises(wb.WorkbenchError, match="outside this dashboard's folder"):
                call()
    for name, message in (("pickled", "loads no pickle"), ("someone/model", "with --model")):
        with pytest.raises(wb.WorkbenchError, match=message):
            open_model(name, access)
    with pytest.raises(wb.WorkbenchError, match="upload limit"):
        open_data(loaded_model, DataChoice(upload=("a.npy", bytes(9 * 2**20))), access)


def test_rows_are_not_padded_to_wide_header():
    table = "text" + ",x" * 50_000 + "\n" + "one text\n" * 50_000
    assert read_texts("a.csv", table.encode()) == ["one text"] * tables.MAX_SAMPLE_COUNT


def test_unpaired_surrogate_is_replaced():
    assert read_texts("a.jsonl", rb'{"text": "cut off \ud83d"}') == ["cut off ?"]


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ";")])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop, she said', "and so he stopped", 'a 7" record'],
        ['"Never again" was the verdict', "it rained all day", "the end came soon"],
        ["it rained all day", '"an open quote', "the end came soon"],
    ],
)
def test_unbalanced_quote_does_not_merge_rows(name, separator, texts):
    rows = [f"label{separator}text", *(f"good{separator}{text}" for text in texts)]
    assert read_texts(name, "\n".join(rows).encode()) == texts


def test_quoted_text_may_span_lines():
    table = b'id,text\n1,"two lines\nof one text"\n2,a short one\n'
    assert read_texts("a.csv", table) == ["two lines of one text", "a short one"]


def test_id_column_with_text_column_name_is_rejected():
    table = "review,remark\n" + "".join(f"R{i},{TEXTS[2]} {i}\n" for i in range(5))
    with pytest.raises(wb.WorkbenchError, match=r"only single words.*'review', 'remark'"):
        read_texts("a.csv", table.encode())


def test_constant_metadata_column_is_not_selected():
    notice = "Shared under the terms of a very long licence agreement"
    records = [{"licence": notice, "answer": f"reply number {i}"} for i in range(30)]
    texts = read_texts("a.jsonl", "\n".join(map(json.dumps, records)).encode())
    assert texts == [record["answer"] for record in records]


def test_chat_is_read_as_its_messages():
    messages = [{"from": "human", "value": "Will it rain?"}, {"from": "bot", "value": "Not today."}]
    line = json.dumps({"origin": "weather desk", "conversations": messages})
    assert read_texts("a.jsonl", line.encode()) == ["Will it rain? Not today."]


@pytest.mark.parametrize("class_count", [2, 3, 4])
def test_sample_contains_every_interleaved_class(class_count):
    lines = [f"class {i % class_count}" for i in range(class_count * tables.MAX_SAMPLE_COUNT)]
    texts = read_texts("a.txt", "\n".join(lines).encode())
    assert min(map(texts.count, lines[:class_count])) > 0.7 * len(texts) / class_count


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "txt"])
def test_large_file_is_streamed(suffix, tmp_path):
    line = {"csv": "7,{}", "jsonl": '{{"text": "{}"}}', "txt": "{}"}[suffix].format(5 * TEXTS[2])
    (path := tmp_path / f"a.{suffix}").write_text(f"{line}\n" * 30_000)
    read_texts("a.txt", b"imports what the reader needs")
    tracemalloc.start()
    with path.open("rb") as file:
        texts = tables.read_texts(path.name, file)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(texts) == tables.MAX_SAMPLE_COUNT
    assert peak_bytes < path.stat().st_size / 4


def test_rgb_conversion_preserves_16_bit_and_transparent_images():
    from PIL import Image

    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    black, white = np.zeros_like(ramp), np.full_like(ramp, 255)
    for pixels, expected in [
        (ramp.astype(np.uint16) * 257, ramp),
        (np.dstack([black, black, black, ramp]), 255 - ramp),
        (np.dstack([white, ramp]), ramp),
    ]:
        image = Image.open(
            io.BytesIO(serialize_to_bytes(Image.fromarray(pixels).save, format="png"))
        )
        assert (np.asarray(_convert_to_rgb(image)) == expected[..., None]).all()
