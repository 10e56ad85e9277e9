"""Fusion of the padding, size queries, views and 1-D convolutions that real networks use."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import workbench as wb
from tests.support import compute_sqnr_db, record_op_names

pytestmark = pytest.mark.filterwarnings("error:wb.fuse runs this call unfused")


def verify_and_get_unfused_ops(model, x, min_sqnr_db=35, engine="auto"):
    q = wb.quantize(model.eval(), calibration=[x], engine=engine)
    fused = wb.fuse(q)
    assert compute_sqnr_db(q(x), fused(x)) > min_sqnr_db
    assert fused(x).stride() == q(x).stride()
    return set(fused.report().unfused)


class FeaturePyramid(nn.Module):
    """Reads its tensors' shapes, as segmentation networks do."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
            for width in (3, 8, 8)
        )
        self.up, self.head = nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skips = [x := layer(x) for layer in self.down]
        for skip in skips[1::-1]:
            x = skip + functional.interpolate(x, size=skip.shape[-2:])
        y = self.up(x)
        missing_sizes = 2 * skips[0].shape[3] - y.shape[3], -skips[0].shape[2] % 2
        y = self.head(functional.pad(y, [missing_sizes[0], 0, 0, missing_sizes[1]]))
        return y.view(len(y), 2, y.shape[2] * y.shape[3])


@pytest.mark.parametrize("entry_point", ["fuse", "compile"])
def test_size_queries_preserve_fusion_for_all_input_sizes(entry_point):
    torch.compiler.reset()
    q = wb.quantize(FeaturePyramid().eval(), calibration=[torch.randn(8, 3, 32, 32)])
    fused = (
        wb.fuse(q) if entry_point == "fuse" else torch.compile(q, backend="workbench", dynamic=True)
    )
    fused(x := torch.randn(2, 3, 32, 48))
    assert not [
        name
        for name in record_op_names(lambda: fused(x))
        if re.search("norm|relu|upsample|pad", name)
    ]
    for size in [(32, 48), (64, 24), (28, 40), (33, 47), (26, 32), (40, 40)]:
        x = torch.randn(2, 3, *size)
        assert compute_sqnr_db(q(x), fused(x)) > 35
    assert entry_point == "compile" or fused.report().traces == 2


@settings(max_examples=20)
@given(
    pad_sizes=st.lists(st.integers(-1, 5), min_size=4, max_size=4),
    rank=st.integers(1, 2),
    pad_value=st.sampled_from([0, 0, 0, 1.5]),
    kernel_size=st.sampled_from([1, 3]),
    stride=st.integers(1, 2),
    groups=st.sampled_from([1, 8]),
)
def test_zero_padding_folds_into_convolution(
    pad_sizes, rank, pad_value, kernel_size, stride, groups
):
    conv, pad = (nn.Conv1d, nn.ConstantPad1d) if rank == 1 else (nn.Conv2d, nn.ConstantPad2d)
    pad_sizes = pad_sizes[: 2 * rank]
    padded = (
        pad(tuple(pad_sizes), pad_value),
        conv(8, 8, kernel_size, stride, kernel_size // 2, groups=groups),
    )
    model = nn.Sequential(conv(3, 8, 1), nn.ReLU(), *padded, conv(8, 4, 1))
    unfused = verify_and_get_unfused_ops(model, torch.randn(2, 3, *(9, 11)[:rank]), 40)
    assert ("pad" in unfused) == (any(pad_sizes) and (pad_value != 0 or min(pad_sizes) < 0))


class ResidualBlock(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        y += x
        return y * y.sigmoid()


def test_conv1d_network_fuses_completely():
    def create_block():
        return nn.Conv1d(16, 16, 3, padding=2, dilation=2), create_batch_norm(16, nn.BatchNorm1d)

    body = ResidualBlock(*create_block(), nn.ReLU(inplace=True), *create_block())
    model = nn.Sequential(nn.Conv1d(2, 16, 5, 2), nn.GELU(), body, nn.Conv1d(16, 3, 1))
    assert not verify_and_get_unfused_ops(model, torch.randn(3, 2, 70))


class PatchEmbedding(nn.Module):
    def __init__(self, postprocess):
        super().__init__()
        self.conv, self.postprocess = nn.Conv2d(3, 8, 2, 2), postprocess

    def forward(self, x):
        return self.postprocess(self.conv(x))


@pytest.mark.parametrize(
    ("postprocess", "expected_unfused"),
    [
        (lambda y: functional.gelu(y.flatten(2).transpose(1, 2)), set()),
        (lambda y: y.permute(0, 2, 3, 1).relu(), set()),
        (lambda y: y.transpose(2, 3) * y.transpose(1, 3), set()),
        (lambda y: y.flatten(2).relu() + torch.ones(64), {"ones", "add"}),
    ],
)
def test_activation_after_views_fuses_into_convolution(postprocess, expected_unfused):
    assert (
        verify_and_get_unfused_ops(PatchEmbedding(postprocess), torch.randn(2, 3, 16, 16), 80)
        == expected_unfused
    )


def create_batch_norm(width, norm_type=nn.BatchNorm2d):
    layer = norm_type(width)
    for tensor in (layer.running_mean, layer.weight, layer.bias):
        nn.init.normal_(tensor)
    return layer


class DenseBlock(nn.Module):
    """Batch norm comes before each convolution, as in DenseNet."""

    def __init__(self, width):
        super().__init__()
        self.first, self.side = nn.Conv2d(3, width, 1), nn.Conv2d(width, 2, 1)
        self.layers = nn.ModuleList(
            nn.Sequential(create_batch_norm(width * i), activation, nn.Conv2d(width * i, width, 1))
            for i, activation in enumerate([nn.ReLU(), nn.SiLU(), nn.Identity()], 1)
        )
        self.last = create_batch_norm(width)

    def forward(self, x):
        features = [self.first(x)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat([self.last(features[-1] + features[0]), self.side(features[0])], 1)


@pytest.mark.parametrize("width", [5, 40])
def test_batch_norm_before_convolution_is_fused(compiled_engine, width):
    x = torch.randn(2, 3, 9, 7)
    assert not verify_and_get_unfused_ops(DenseBlock(width), x, 30, engine=compiled_engine.name)


@settings(max_examples=20)
@given(
    size=st.integers(6, 13),
    kernel_size=st.integers(2, 4),
    stride=st.integers(1, 3),
    has_padding=st.booleans(),
)
def test_ceil_mode_max_pool_fuses_when_equivalent_to_padding(
    size, kernel_size, stride, has_padding
):
    pool = nn.MaxPool2d(kernel_size, stride, int(has_padding), ceil_mode=True)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), pool, nn.Conv2d(8, 4, 1))
    assert bool(verify_and_get_unfused_ops(model, torch.randn(2, 3, size, 9), 50)) == (
        has_padding + stride > kernel_size
    )
