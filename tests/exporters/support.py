"""Small models to export, and helpers that build and run the exported C++ program."""

import os
import subprocess

import torch
from torch import nn

import workbench as wb
from workbench.loading.examples import GatedNetwork


class ResidualNetwork(nn.Module):
    def __init__(self):
        super().__init__()

        def create_block(in_channels, kernel_size):
            return nn.Conv2d(
                in_channels, 16, kernel_size, padding=kernel_size // 2
            ), nn.BatchNorm2d(16)

        self.stem = nn.Sequential(*create_block(3, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.branch = nn.Sequential(*create_block(16, 1), nn.ReLU(), *create_block(16, 3))
        self.last, self.head = nn.Sequential(*create_block(16, 3), nn.ReLU6()), nn.Linear(16, 10)

    def forward(self, image):
        x = self.stem(image)
        y = self.branch(x)
        y += x
        return self.head(self.last(y.relu()).mean((2, 3)))


def _calibrate_batch_norms(model, batches):
    """Give each batch norm the running statistics of `batches`, and weights of both signs."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
            norm.weight.data[::3] = -1
            nn.init.normal_(norm.bias, std=0.2)
    with torch.no_grad():
        for batch in batches:
            model(batch)
    return model.eval(), batches


def build_residual_case():
    return _calibrate_batch_norms(ResidualNetwork(), list(torch.randn(8, 4, 3, 12, 12)))


def build_gated_case():
    return _calibrate_batch_norms(GatedNetwork(), list(torch.randn(8, 1, 3, 12, 12)))


def create_token_batch(batch_size=2, length=12):
    ids = torch.randint(100, (batch_size, length))
    mask = torch.ones_like(ids)
    mask[1:, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def build_bert_case():
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=100,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
    )
    return BertModel(config).eval(), [create_token_batch() for _ in range(4)]


def quantize_for_target(export_format, build_model_and_batches):
    model, batches = build_model_and_batches()
    return wb.quantize(
        model, wb.QConfig.preset("auto", target=export_format), calibration=batches
    ), batches


def build_program(samples_directory, *cmake_options):
    """Build the C++ program with the commands in its CMakeLists.txt, and return its path."""
    build_directory = samples_directory / "build"
    subprocess.run(
        ["cmake", "-S", samples_directory, "-B", build_directory, *cmake_options], check=True
    )
    subprocess.run(["cmake", "--build", build_directory], check=True)
    return build_directory / "check"


def run_program(*command):
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
