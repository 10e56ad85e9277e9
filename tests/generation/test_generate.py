"""wb.generate, compared with transformers' `generate`."""

import gc
import weakref

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests.support import load_passages, record_op_names
from workbench.engines.registry import get_best_engine
from workbench.generation import loop
from workbench.generation.head import EXACT_LOGIT_MARGIN, quantize_head
from workbench.graph.ops.linear import RescoredHead

pytestmark = pytest.mark.filterwarnings("error:wb.generate runs")

BASE_CONFIG = {
    "vocab_size": 200,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED_QUERY_CONFIG = {"num_key_value_heads": 2, "intermediate_size": 96}
FAMILIES = {
    "llama": GROUPED_QUERY_CONFIG,
    "gpt2": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.15},
    "qwen3": {**GROUPED_QUERY_CONFIG, "head_dim": 32},  # a norm between the projection and RoPE
    "mistral": {**GROUPED_QUERY_CONFIG, "sliding_window": 6},
    "gpt_neox": {"intermediate_size": 96},  # applies RoPE to only part of each head
}


def build_model(family, **changes):
    torch.manual_seed(0)
    config_values = {**BASE_CONFIG, **FAMILIES.get(family, {}), **changes}
    config = transformers.AutoConfig.for_model(family, **config_values)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def create_padded_prompts(lengths):
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return torch.randint(2, 200, mask.shape) * mask, mask.long()


@pytest.fixture(scope="module")
def llama():
    # With float activations, no rounding can amplify a last-bit difference into another token.
    return wb.quantize(build_model("llama"), "weight-only")


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_one_fused_graph_matches_transformers_tokens(family):
    q = wb.quantize(build_model(family), "weight-only")
    for lengths in ([1], [9], [3, 20, 11]):
        ids, mask = create_padded_prompts(lengths)
        expected = q.generate(ids, attention_mask=mask, max_new_tokens=20)
        assert wb.generate(q, ids, 20, attention_mask=mask).equal(expected)
    (trace,) = loop.prepare_generation(q).step.trace_cache.traces
    fused, unfused = trace.count_ops()
    assert (fused["cached_attention"], fused["rescored_head"]) == (2, 1)
    assert "neg" not in unfused


@pytest.mark.parametrize(
    ("family", "changes", "engine"),
    [
        ("llama", {"head_dim": 12}, "auto"),
        ("gemma2", {**GROUPED_QUERY_CONFIG, "head_dim": 16, "sliding_window": 6}, "auto"),
        ("llama", {}, "reference"),
    ],
)
def test_unfused_attention_matches_transformers_on_preallocated_cache(family, changes, engine):
    q = wb.quantize(build_model(family, **changes), "weight-only", engine=engine)
    ids, mask = create_padded_prompts([4, 9])
    expected = q.generate(ids, attention_mask=mask, max_new_tokens=12)
    assert wb.generate(q, ids, 12, attention_mask=mask).equal(expected)


def test_bfloat16_model_is_fused_and_keeps_its_dtype():
    q, ids = wb.quantize(build_model("llama").bfloat16(), "weight-only"), torch.tensor([[5, 6, 7]])
    assert "workbench::cached_attention" in record_op_names(lambda: wb.generate(q, ids, 1))
    actual = wb.generate(q, ids, 8)
    assert q.dtype == q.lm_head.weight.dtype == torch.bfloat16
    assert actual.equal(q.float().generate(ids, max_new_tokens=8))


def test_float_model_head_is_not_quantized():
    model, ids = build_model("gpt2"), torch.tensor([[5, 6, 7]])
    assert wb.generate(model, ids, 12).equal(model.generate(ids, max_new_tokens=12))
    assert "workbench::rescored_head" not in record_op_names(lambda: wb.generate(model, ids, 2))


def test_sequence_is_independent_of_other_batch_rows():
    q, (ids, _) = wb.quantize(build_model("llama"), "dynamic"), create_padded_prompts([7] * 6)
    assert wb.generate(q, ids, 16)[2:3].equal(wb.generate(q, ids[2:3], 16))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 8},
        {"do_sample": True, "top_p": 0.8, "num_return_sequences": 3},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
    ],
)
def test_sampling_and_penalties_match_transformers(llama, options):
    ids = torch.tensor([[5, 6, 7]])
    torch.manual_seed(1)
    expected = llama.generate(ids, max_new_tokens=12, **options)
    torch.manual_seed(1)
    assert wb.generate(llama, ids, 12, **options).equal(expected)


def test_sequences_stop_at_eos_independently_and_are_streamed(llama):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    ids, streamer = create_padded_prompts([5, 5])[0], Streamer()
    unconstrained = wb.generate(llama, ids, 12)
    eos_token_ids = [int(unconstrained[0, 7]), int(unconstrained[1, 11])]
    actual = wb.generate(llama, ids, 10**9, eos_token_id=eos_token_ids, streamer=streamer)
    assert actual.equal(llama.generate(ids, max_new_tokens=12, eos_token_id=eos_token_ids))
    assert actual[0, -1] == 0
    assert streamer.pop() is None
    assert torch.column_stack(streamer).equal(actual)


def test_chunked_prefill_and_cache_growth_preserve_tokens(llama, monkeypatch):
    ids, mask = create_padded_prompts([11, 4])
    expected = wb.generate(llama, ids, 60, attention_mask=mask)
    monkeypatch.setattr(loop, "PREFILL_CHUNK_SIZE", 5)
    monkeypatch.setattr(loop, "EXTRA_CACHE_CAPACITY", 1)
    assert wb.generate(wb.fuse(llama), ids, 60, attention_mask=mask).equal(expected)


def test_step_cache_tracks_new_weights_and_releases_model():
    q, ids = (
        wb.quantize(build_model("gpt2", num_hidden_layers=1), "weight-only"),
        torch.tensor([[5]]),
    )
    before = wb.generate(q, ids, 8)
    q.lm_head.weight.copy_(q.lm_head.weight.flip(0))
    assert wb.generate(q, ids, 8).equal(q.generate(ids, max_new_tokens=8))
    assert not wb.generate(q, ids, 8).equal(before)
    model_reference = weakref.ref(q)
    del q
    gc.collect()
    assert model_reference() is None


def test_fallback_to_transformers_loop_warns_with_reason(llama):
    ids = torch.tensor([[5, 6, 7]])
    with pytest.warns(wb.WorkbenchWarning, match="asked for beam search"):
        actual = wb.generate(llama, ids, 4, num_beams=2)
    assert actual.equal(llama.generate(ids, max_new_tokens=4, num_beams=2))
    recurrent = build_model("mamba")
    with pytest.warns(wb.WorkbenchWarning, match="its cache has a"):
        assert wb.generate(recurrent, ids, 2).shape == (1, 5)


def test_invalid_argument_error_names_the_cause(llama):
    with pytest.raises(wb.WorkbenchError, match="a Linear cannot generate"):
        wb.generate(nn.Linear(2, 2), torch.tensor([[1]]))
    for ids in ("text", torch.tensor([1, 2]), torch.ones(1, 2), torch.ones(1, 0).long()):
        with pytest.raises(wb.WorkbenchError, match=r"\[batch, tokens\]"):
            wb.generate(llama, ids)
    with pytest.raises(wb.WorkbenchError, match="max_new_tokens"):
        wb.generate(llama, torch.tensor([[1]]), 0)
    with pytest.raises(wb.WorkbenchError, match="attention_mask"):
        wb.generate(llama, torch.tensor([[1, 2]]), attention_mask=torch.ones(1, 3))


@settings(max_examples=25)
@given(
    vocabulary_size=st.integers(1, 3000),
    width=st.integers(1, 150),
    has_bias=st.booleans(),
    is_argmax_only=st.booleans(),
)
def test_rescored_head_is_exact_near_max_logit(vocabulary_size, width, has_bias, is_argmax_only):
    head = nn.Linear(width, vocabulary_size, has_bias).requires_grad_(False)
    head.weight.mul_(6)[:, 0] += 3
    x = torch.randn(5, width)
    x[:, 0] *= 30
    quantized_head = quantize_head(head, get_best_engine(), is_argmax_only)
    logits = RescoredHead(x, *quantized_head, head.weight, head.bias).run()
    expected = head(x)
    is_near_max = expected >= expected.amax(1, keepdim=True) - (
        0 if is_argmax_only else EXACT_LOGIT_MARGIN - 0.01
    )
    torch.testing.assert_close(logits[is_near_max], expected[is_near_max], atol=1e-3, rtol=1e-5)
    torch.testing.assert_close(logits.amax(1), expected.amax(1), atol=1e-3, rtol=1e-5)


@pytest.mark.hub
def test_rescored_head_preserves_gpt2_distribution():
    name = "openai-community/gpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(load_passages(3, 1), return_tensors="pt").input_ids
    states, head = model.transformer(ids).last_hidden_state[0], model.lm_head
    expected = head(states).log_softmax(-1)
    for is_argmax_only in (True, False):
        quantized_head = quantize_head(head, get_best_engine(), is_argmax_only)
        logits = RescoredHead(states, *quantized_head, head.weight, None).run()
        assert logits.argmax(-1).equal(expected.argmax(-1))
    assert (expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean() < 1e-4

    q = wb.quantize(model, "dynamic")
    ids = tokenizer("I went to the", return_tensors="pt").input_ids
    actual = wb.generate(q, ids, 60, stop_strings=["."], tokenizer=tokenizer)[0]
    assert "." in tokenizer.decode(actual[-1])
    assert "." not in tokenizer.decode(actual[:-1])
