"""Saving and exporting preserve unrelated files and file permissions."""

import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import workbench as wb
from tests.support import build_language_model, build_mlp, save_tokenizer

WRITERS = {
    "workbench": lambda directory: wb.save(wb.quantize(build_mlp()), directory),
    "compressed": lambda directory: wb.save(
        wb.quantize(build_language_model()), directory, format="compressed-tensors"
    ),
    "onnx": lambda directory: wb.export(
        wb.quantize(build_mlp()), torch.ones(2, 32), directory / "a.onnx"
    ),
}


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        ("workbench", "workbench.json"),
        ("compressed", "generation_config.json"),
        ("compressed", "model.safetensors"),
        ("onnx", "a.onnx"),
        ("onnx", "a-onnx/samples.txt"),
        ("onnx", "a-onnx/main.cpp"),
    ],
)
def test_unrelated_file_is_not_overwritten(writer, name, tmp_path):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text('{"mine": true}')
    with pytest.raises(wb.WorkbenchError, match=r"(?i)choose"):
        WRITERS[writer](tmp_path)
    assert (list_files(tmp_path), path.read_text()) == ([path], '{"mine": true}')


@pytest.mark.parametrize(
    "writer", ["workbench", "compressed", pytest.param("onnx", marks=pytest.mark.slow)]
)
def test_overwrite_preserves_file_permissions(writer, tmp_path):
    WRITERS[writer](tmp_path)
    for path in list_files(tmp_path):
        path.chmod(0o640)
    WRITERS[writer](tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in list_files(tmp_path)} == {0o640}


def test_concurrent_saves_leave_one_complete_model(tmp_path):
    models, x = [wb.quantize(build_mlp()) for _ in range(4)], torch.randn(2, 32)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda q: wb.save(q, tmp_path), 10 * models))
    assert len(list_files(tmp_path)) == 2
    assert any(wb.load(tmp_path, build_mlp())(x).equal(q(x)) for q in models)


def test_overwrite_replaces_or_removes_chat_template(tmp_path):
    for index, template in enumerate(["{{ messages }}", None]):
        save_tokenizer(source := tmp_path / str(index), template)
        build_language_model().save_pretrained(source)
        wb.save(wb.quantize(wb.load_model(source)), tmp_path / "out", format="compressed-tensors")
        assert (
            transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
        )
