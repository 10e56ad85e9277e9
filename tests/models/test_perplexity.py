import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

import workbench as wb
from tests.support import load_passages

pytestmark = [pytest.mark.hub, pytest.mark.extended]
MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smoothquant_preserves_language_model_perplexity():
    try:
        hf_hub_download(MODEL_NAME, "config.json")
    except HfHubHTTPError as error:
        if error.response.status_code not in (403, 404):
            raise
        pytest.skip(f"this mirror of the hub does not have {MODEL_NAME}")
    model = wb.load_model(MODEL_NAME)
    quantized = wb.quantize(model, "smoothquant", calibration=wb.sample_batches(model))
    comparison = wb.compare(model, quantized, wb.sample_batches(model, load_passages(30, 12)))
    float_perplexity, int8_perplexity = comparison.perplexity
    assert int8_perplexity < 1.01 * float_perplexity
    assert comparison.kl < 0.008
