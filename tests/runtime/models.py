"""Small models with the patterns that the fusion pass looks for."""

import torch
import transformers
from torch import nn
from torch.nn import functional

SMALL_CONFIG = {
    "vocab_size": 60,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 72,
}


def build_bert(**changes):
    config = transformers.BertConfig(**SMALL_CONFIG, **changes)
    return transformers.BertModel(config, add_pooling_layer=False).eval()


def build_llama():
    return transformers.LlamaModel(
        transformers.LlamaConfig(**SMALL_CONFIG, num_key_value_heads=2)
    ).eval()


def build_gpt2():
    return transformers.GPT2Model(transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4)).eval()


def build_mpnet():
    return transformers.MPNetModel(transformers.MPNetConfig(**SMALL_CONFIG)).eval()


def build_t5_encoder():
    config = transformers.T5Config(
        vocab_size=60,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        feed_forward_proj="gated-gelu",
    )
    return transformers.T5EncoderModel(config).eval()


class FeatureNet(nn.Module):
    """Convolutions with batch norm, leaky ReLU, pooling, a residual, upsampling, mul and cat."""

    def __init__(self, width=16):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width)
        self.norm.running_mean.normal_(std=0.2)
        self.norm.running_var.uniform_(0.5, 2)
        self.side, self.inner, self.outer = (
            nn.Conv2d(width, width, 3, padding=1) for _ in range(3)
        )
        self.low, self.head = nn.Conv2d(width, width, 1), nn.Conv2d(2 * width, 4, 1)
        self.eval()

    def forward(self, x):
        skip = functional.leaky_relu(self.norm(self.stem(x)), 0.2, inplace=True)
        x = functional.max_pool2d(self.side(skip), 2).relu()
        y = self.outer(self.inner(x).relu_())
        y += x
        x = functional.interpolate(self.low(y.relu()), scale_factor=2)
        return self.head(torch.cat([x * skip, x], 1))
