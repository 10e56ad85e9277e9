"""Writes the folders beside this file, with llmcompressor 0.15.0 in an environment of its own."""

from pathlib import Path

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast


def scheme(modifier, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return modifier(config_groups={"group_0": group}, ignore=["lm_head"])


RECIPES = {
    "w8a8-dynamic": [
        SmoothQuantModifier(smoothing_strength=0.8),
        GPTQModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"]),
    ],
    "w8a8-static": scheme(
        QuantizationModifier, {"strategy": "tensor"}, {"strategy": "tensor", "symmetric": False}
    ),
    "w8a16": scheme(QuantizationModifier, {"strategy": "channel"}),
    "w4a16": scheme(GPTQModifier, {"num_bits": 4, "group_size": 16, "symmetric": False}),
}

for name, recipe in RECIPES.items():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        tie_word_embeddings=True,
    )
    folder = Path(__file__).parent / name
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    model = LlamaForCausalLM.from_pretrained(folder, disable_mmap=True)
    samples = [{"input_ids": ids} for ids in torch.randint(32, (16, 24))]
    oneshot(
        model=model,
        processor=PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())),
        dataset=torch.utils.data.DataLoader(samples),
        recipe=recipe,
    )
    model.save_pretrained(folder, save_compressed=True)
    for file in folder.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            file.unlink()
