"""Helpers that several test files share."""

import math
import os
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn

from workbench.exporters.driver import ONNX_PYTHON_VERSION
from workbench.layers.base import Int8Layer

ROOT = Path(__file__).parent.parent
needs_onnx = pytest.mark.skipif(
    sys.version_info[:2] > ONNX_PYTHON_VERSION, reason="onnxruntime has no build for this Python"
)


def create_extended_param(*values):
    """Return parameters for a test case that runs only with `-m extended`."""
    return pytest.param(*values, marks=pytest.mark.extended)


def skip_outside_ci(reason):
    """Skip the test, or fail it in CI, which has every program, model and external file."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def get_shared_path(name):
    """Return the path of an external test file in ../shared."""
    if not (path := ROOT.parent / "shared" / name).exists():
        skip_outside_ci(f"needs ../shared/{name}")
    return path


def compute_sqnr_db(expected, actual):
    assert expected.shape == actual.shape
    noise = (expected.double() - actual.double()).square().sum().item()
    return 10 * math.log10(expected.double().square().sum().item() / noise) if noise else math.inf


def get_int8_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Int8Layer)}


def build_mlp(width=32):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 8)).eval()


def build_language_model(model_type="llama", **overrides):
    import transformers

    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    settings = {"num_attention_heads": 4, "pad_token_id": 0, "initializer_range": 0.15}
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_tokenizer(directory, chat_template=None):
    import transformers

    tokens = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "rain", "sun", "falls", "shines", "the"
    tokenizer = transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(directory)


def create_outlier_input(row_count, width=32):
    x = torch.randn(row_count, width)
    x[:, 3] *= 60
    return x


def record_op_names(function):
    """Return the names of the operators that `function` runs."""
    with torch.no_grad(), torch.profiler.profile() as profile:
        function()
    return [event.name for event in profile.events()]


def load_passages(start_index, count, word_count=200):
    """Return English passages from Python's documentation."""
    words = re.sub(r"\s+", " ", " ".join(topics[key] for key in sorted(topics))).split()
    return [
        " ".join(words[600 * i : 600 * i + word_count])
        for i in range(start_index, start_index + count)
    ]


def load_photos(names, count, image_size=224):
    """Return normalized crops of the photographs that scikit-image ships."""
    from skimage import data

    generator, crops = torch.Generator().manual_seed(0), []
    for index in range(count):
        image = torch.from_numpy(getattr(data, names[index % len(names)])()).permute(2, 0, 1)
        top, left = (int(torch.randint(n - 280, (), generator=generator)) for n in image.shape[1:])
        crop = image[None, :, top : top + 280, left : left + 280] / 255
        crops.append((nn.functional.interpolate(crop, image_size, mode="bilinear") - 0.45) / 0.225)
    return [crop.contiguous() for crop in crops]


def load_calibration_photos(count=12):
    return load_photos(("astronaut", "coffee", "hubble_deep_field"), count)


def load_evaluation_photos(count=6):
    return load_photos(("chelsea", "rocket"), count)


class FunctionModule(nn.Module):
    """A module in eval mode, from a function of (module, *inputs) and the attributes it uses."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)
