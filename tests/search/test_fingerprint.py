import os
import subprocess
import sys
import threading

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.models import build_llama
from tests.support import ROOT
from tests.zoo import AllLayersModel
from workbench.search.fingerprint import compute_fingerprint

NOTEBOOK_SOURCE = """
import torch
from torch import nn
GAIN = 2
def add_offset(x):
    return x + 1
class Net(nn.Module):
    limit = 6
    def __init__(self):
        super().__init__()
        self.act, self.names = nn.LeakyReLU(0.1), {"a", "b", "c"}
        self.after = lambda x: x.abs()
        self.register_buffer("shift", torch.ones(3), persistent=False)
    @torch.no_grad()
    def forward(self, x):
        return self.after(self.act(add_offset(x) * GAIN).clamp(max=self.limit).tanh())
"""


def compute_notebook_fingerprint(source):
    exec(source, namespace := {"__name__": "__main__"})
    return compute_fingerprint(namespace["Net"]())


@pytest.mark.parametrize(
    "edit",
    [
        ("GAIN = 2", "GAIN = 3"),
        ("x + 1", "x - 1"),
        ("limit = 6", "limit = 7"),
        ("0.1", "0.2"),
        ("abs", "neg"),
        ("ones", "zeros"),
        ("tanh", "sigmoid"),
    ],
)
def test_fingerprint_changes_with_model_code(edit):
    assert compute_notebook_fingerprint(NOTEBOOK_SOURCE) == compute_notebook_fingerprint(
        f"\n{NOTEBOOK_SOURCE}"
    )
    assert compute_notebook_fingerprint(NOTEBOOK_SOURCE) != compute_notebook_fingerprint(
        NOTEBOOK_SOURCE.replace(*edit)
    )


@given(st.data())
def test_fingerprint_changes_with_one_weight_bit(data):
    original_fingerprint = compute_fingerprint(model := AllLayersModel())
    weight = data.draw(st.sampled_from(list(model.parameters()))).data.view(-1)
    weight.view(torch.int32)[data.draw(st.integers(0, len(weight) - 1))] ^= 1
    assert compute_fingerprint(model) != original_fingerprint


def compute_sample_fingerprints():
    torch.manual_seed(0)
    model = build_llama()
    model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    return [
        compute_fingerprint([model, AllLayersModel()]),
        compute_notebook_fingerprint(NOTEBOOK_SOURCE),
    ]


@pytest.mark.slow
def test_fingerprint_is_stable_across_processes():
    code = (
        "from tests.search.test_fingerprint import compute_sample_fingerprints\n"
        "print(*compute_sample_fingerprints())"
    )
    options = {"cwd": ROOT, "text": True, "env": os.environ | {"PYTHONHASHSEED": "7"}}
    output = subprocess.check_output([sys.executable, "-c", code], **options)
    assert output.split() == compute_sample_fingerprints()


def test_unpicklable_value_gets_unique_fingerprint():
    assert compute_fingerprint(lock := threading.Lock()) != compute_fingerprint(lock)
