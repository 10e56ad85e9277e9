"""The format of torch.save before zip files, which torch.load no longer reads safely."""

import pickle

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests.runtime.models import build_llama
from workbench.core.legacy_pickles import STORAGE_DTYPES
from workbench.core.pickles import read_pickle


def save_legacy_pickle(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return path


@given(
    dtype=st.sampled_from(list(STORAGE_DTYPES.values())),
    shape=st.tuples(st.integers(0, 5), st.integers(0, 5)),
)
def test_tensors_and_views_round_trip(tmp_path, dtype, shape):
    tensor = (10 * torch.rand(shape)).to(dtype)
    expected = {"dense": tensor, "view": tensor.T[1:], "parameter": nn.Parameter(torch.rand(()))}
    actual = read_pickle(save_legacy_pickle(expected, tmp_path / "weights.bin"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_load_model_matches_safetensors(tmp_path):
    model, input_ids = (
        transformers.LlamaForCausalLM(build_llama().config),
        torch.randint(60, (1, 5)),
    )
    model.generation_config.eos_token_id = [3, 4]
    model.save_pretrained(tmp_path)
    expected = wb.load_model(tmp_path)
    save_legacy_pickle(expected.state_dict(), tmp_path / "pytorch_model.bin")
    expected_logits = expected(input_ids).logits
    (tmp_path / "model.safetensors").unlink()
    actual = wb.load_model(tmp_path)
    assert actual(input_ids).logits.equal(expected_logits)
    assert (actual.name_or_path, actual.generation_config.eos_token_id) == (str(tmp_path), [3, 4])
    with pytest.raises(wb.WorkbenchError):
        wb.load_model(tmp_path, allow_pickle=False)


def test_code_in_file_is_not_executed(tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "executed"), "w")

    with pytest.raises(pickle.UnpicklingError, match="open is not part of a state dict"):
        read_pickle(save_legacy_pickle({"weight": CreatesFile()}, tmp_path / "weights.bin"))
    assert not (tmp_path / "executed").exists()


def test_truncated_storage_is_rejected(tmp_path):
    path = save_legacy_pickle({"weight": torch.ones(100)}, tmp_path / "weights.bin")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="400 bytes is truncated"):
        read_pickle(path)
