import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests.runtime.models import SMALL_CONFIG, build_bert
from workbench.analysis.compare import MAX_CHUNK_ELEMENTS
from workbench.widgets import VerdictView


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SMALL_CONFIG, initializer_range=0.2)
    model = transformers.LlamaForCausalLM(config).eval()
    return model, wb.quantize(model, "int4")


def compute_perplexity_from_loss(model, **batch):
    with torch.no_grad():
        return float(model(**batch).loss.exp())


def test_perplexity_matches_model_loss_and_kl_matches_kl_div(llama):
    ids = torch.randint(60, (6, 9))
    result = wb.compare(*llama, ids.split(4))
    perplexities = [
        compute_perplexity_from_loss(model, input_ids=ids, labels=ids) for model in llama
    ]
    assert result.perplexity == pytest.approx(perplexities, rel=1e-4)
    expected, actual = (model(ids).logits.detach().flatten(0, 1).log_softmax(1) for model in llama)
    kl = nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
    assert result.kl == pytest.approx(float(kl), rel=1e-3)

    row = result.table()[0]
    assert (row["KL"], row["int8 perplexity"]) == (result.kl, result.perplexity[1])
    (view := VerdictView()).show(result)
    for text in (result.headline(), view.children[1].value):
        assert f"{result.perplexity[0]:.4g} to {result.perplexity[1]:.4g}" in text


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(2, 7), min_size=1, max_size=3),
    padding_side=st.sampled_from(["left", "right"]),
    batch_format=st.sampled_from(["mapping", "labelled", "tuple"]),
)
def test_padding_does_not_change_metrics(llama, lengths, padding_side, batch_format):
    rows = [torch.randint(1, 60, (length,)) for length in lengths]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=padding_side)
    arguments = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    batch = {
        "mapping": arguments,
        "labelled": arguments | {"labels": ids},
        "tuple": (*arguments.values(),),
    }
    unpadded, padded = (
        wb.compare(*llama, inputs)
        for inputs in ([row[None] for row in rows], [batch[batch_format]])
    )
    assert (*padded.perplexity, padded.kl, padded.sqnr_db) == pytest.approx(
        (*unpadded.perplexity, unpadded.kl, unpadded.sqnr_db), rel=1e-3
    )


def test_perplexity_excludes_ignored_labels(llama):
    ids = torch.randint(60, (2, 9))
    batch = {"input_ids": ids, "labels": ids.where(torch.arange(9) > 4, -100)}
    config = transformers.T5Config(
        vocab_size=60, d_model=32, d_kv=8, d_ff=48, num_layers=1, decoder_start_token_id=0
    )
    for model in (llama[0], transformers.T5ForConditionalGeneration(config).eval()):
        result = wb.compare(model, wb.quantize(model), [batch])
        assert result.perplexity[0] == pytest.approx(
            compute_perplexity_from_loss(model, **batch), rel=1e-4
        )


def test_perplexity_is_computed_only_for_language_models():
    ids, encoder = torch.randint(60, (2, 9)), build_bert()
    assert wb.compare(encoder, wb.quantize(encoder), [ids]).perplexity is None
    model = nn.Sequential(nn.Embedding(60, 16), nn.Linear(16, 60))
    quantized = wb.quantize(model)
    assert wb.compare(model, quantized, [ids]).perplexity is None
    loss = nn.functional.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    result = wb.compare(model, quantized, [ids], language_model=True)
    assert result.perplexity[0] == pytest.approx(loss.exp().item(), rel=1e-4)
    with pytest.raises(wb.WorkbenchError, match="no next token"):
        wb.compare(model, quantized, [ids[:, :1]], language_model=True)


def test_compare_does_not_copy_large_logits():
    model = nn.Sequential(nn.Embedding(2**17, 4), nn.Linear(4, 2**17))
    quantized, ids = (
        wb.quantize(model, wb.QConfig(overrides={"1": "float"})),
        torch.randint(99, (1, 80)),
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        wb.compare(model, quantized, [ids], language_model=True)
    large_allocations = [
        event for event in profile.events() if event.self_cpu_memory_usage > 8 * MAX_CHUNK_ELEMENTS
    ]
    assert len(large_allocations) == 2  # the logits of each model
