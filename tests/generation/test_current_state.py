"""wb.generate uses the model's current weights and settings."""

import copy

import pytest
import torch
import transformers

import workbench as wb
from tests.support import build_language_model

pytestmark = pytest.mark.slow
PROMPT = torch.arange(5, 12)[None]


def quantize_language_model(dtype=torch.float32, **changes):
    model = build_language_model(eos_token_id=None, **changes).to(dtype)
    return wb.quantize(model, "weight-only")


@pytest.mark.filterwarnings("error:wb.generate runs")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_changed_weights_take_effect(dtype):
    q = quantize_language_model(dtype)
    other_state = quantize_language_model(dtype).state_dict()
    changes = [
        lambda: q.lm_head.weight.data.copy_(q.lm_head.weight.flip(0)),
        lambda: q.model.norm.weight.data.neg_(),
        lambda: q.load_state_dict(other_state),
    ]
    for change in changes:
        before = wb.generate(q, PROMPT, 6)
        change()
        after = wb.generate(q, PROMPT, 6)
        assert after.equal(wb.generate(copy.deepcopy(q), PROMPT, 6))
        assert not after.equal(before)


@pytest.mark.filterwarnings("error:wb.generate runs")
def test_length_comes_from_options_then_configs():
    q = quantize_language_model()

    def count_new_tokens(**options):
        return wb.generate(q, PROMPT, **options).shape[1] - PROMPT.shape[1]

    config = transformers.GenerationConfig(max_new_tokens=3)
    assert count_new_tokens() == 64
    assert count_new_tokens(max_length=9) == 2
    assert count_new_tokens(generation_config=config) == 3
    assert count_new_tokens(generation_config=config, max_new_tokens=4) == 4
    q.generation_config.max_new_tokens = 5
    assert count_new_tokens() == 5


@pytest.mark.filterwarnings("ignore:wb.generate runs")
def test_length_dependent_rope_matches_transformers():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    q = quantize_language_model(max_position_embeddings=8, rope_parameters=rope)
    expected = copy.deepcopy(q).generate(PROMPT, max_new_tokens=24)
    assert wb.generate(q, PROMPT, 24).equal(expected)
