"""SmoothQuant's int8 OPT, built from torch-int's modules. wb.load reads its checkpoints.

The decoder, including its KV cache and attention masks, is inherited from transformers.
"""

import copy
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.models.opt import modeling_opt as opt

from workbench.checkpoints import smoothquant
from workbench.checkpoints.schema import FLOAT_DTYPES
from workbench.checkpoints.skeletons import remove_code_settings
from workbench.checkpoints.source import Checkpoint
from workbench.core.errors import FormatError
from workbench.layers.composite import build_linear
from workbench.layers.opt import PROBABILITY_QUANT_MAX, Int8AttentionBase
from workbench.torch_int.nn.bmm import BMM_S8T_S8N_F32T, BMM_S8T_S8N_S8T
from workbench.torch_int.nn.fused import LayerNormQ
from workbench.torch_int.nn.linear import W8A8B8O8Linear, W8A8B8O8LinearReLU, W8A8BFP32OFP32Linear

LayerScales = Sequence[Mapping[str, float]]


class Int8OPTAttention(Int8AttentionBase):
    """OPT self-attention with int8 input, projections and batched GEMMs.

    Args:
        embed_dim: The hidden size.
        num_heads: The number of heads, which must divide `embed_dim`.
    """

    def __init__(self, embed_dim: int, num_heads: int) -> None:
        super().__init__()
        if embed_dim % num_heads:
            raise ValueError(f"{num_heads} heads do not divide an embed_dim of {embed_dim}.")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.layer_idx = 0
        self.qk_bmm, self.pv_bmm = BMM_S8T_S8N_F32T(1.0), BMM_S8T_S8N_S8T(1.0)
        self.k_proj, self.v_proj, self.q_proj = (
            W8A8B8O8Linear(embed_dim, embed_dim) for _ in range(3)
        )
        self.out_proj = W8A8BFP32OFP32Linear(embed_dim, embed_dim)

    def project_qkv(self, hidden_states: Tensor) -> Sequence[Tensor]:
        return [layer(hidden_states) for layer in (self.q_proj, self.k_proj, self.v_proj)]

    def compute_scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        return self.qk_bmm(queries, keys)

    def compute_context(self, probabilities: Tensor, values: Tensor) -> Tensor:
        return self.pv_bmm(probabilities, values)

    @classmethod
    def from_float(
        cls,
        module: Any,
        input_scale: float,
        q_output_scale: float,
        k_output_scale: float,
        v_output_scale: float,
        out_input_scale: float,
    ) -> Self:
        """Quantize a float attention module with static scales.

        Args:
            module: A transformers `OPTAttention`.
            input_scale: The scale of the int8 input.
            q_output_scale: The scale of `q_proj`'s output.
            k_output_scale: The scale of `k_proj`'s output.
            v_output_scale: The scale of `v_proj`'s output.
            out_input_scale: The scale of `out_proj`'s input.

        Returns:
            The int8 module.
        """
        with torch.device("meta"):
            attention = cls(module.embed_dim, module.num_heads)
        scaling = module.scaling
        query: Any = build_linear(module.q_proj.weight * scaling, module.q_proj.bias * scaling)
        attention.q_proj = W8A8B8O8Linear.from_float(query, input_scale, q_output_scale * scaling)
        attention.k_proj = W8A8B8O8Linear.from_float(module.k_proj, input_scale, k_output_scale)
        attention.v_proj = W8A8B8O8Linear.from_float(module.v_proj, input_scale, v_output_scale)
        attention.out_proj = W8A8BFP32OFP32Linear.from_float(module.out_proj, out_input_scale)
        attention.qk_bmm = BMM_S8T_S8N_F32T.from_scale(q_output_scale * scaling, k_output_scale)
        attention.pv_bmm = BMM_S8T_S8N_S8T.from_scale(
            1 / PROBABILITY_QUANT_MAX, v_output_scale, out_input_scale
        )
        attention.layer_idx = module.layer_idx
        return attention.to(query.weight.device)


class Int8OPTDecoderLayer(opt.OPTDecoderLayer):
    """An OPT decoder layer with int8 attention and MLP, and a float residual stream.

    Args:
        embed_dim: The hidden size.
        num_attention_heads: The number of heads, which must divide `embed_dim`.
        ffn_dim: The MLP's intermediate size.
    """

    def __init__(self, embed_dim: int, num_attention_heads: int, ffn_dim: int) -> None:
        nn.Module.__init__(self)
        self.embed_dim = embed_dim
        self.self_attn = Int8OPTAttention(embed_dim, num_attention_heads)
        self.self_attn_layer_norm = LayerNormQ(embed_dim)
        self.fc1 = W8A8B8O8LinearReLU(embed_dim, ffn_dim)
        self.fc2 = W8A8BFP32OFP32Linear(ffn_dim, embed_dim)
        self.final_layer_norm = LayerNormQ(embed_dim)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        quantized_input = self.self_attn_layer_norm(hidden_states)
        attention_output, _ = self.self_attn(
            quantized_input, attention_mask=attention_mask, **options
        )
        hidden_states = hidden_states + attention_output.to(hidden_states.dtype)
        mlp_output = self.fc2(self.fc1(self.final_layer_norm(hidden_states)))
        return hidden_states + mlp_output.to(hidden_states.dtype)

    @classmethod
    def from_float(
        cls,
        module: Any,
        attn_input_scale: float,
        q_output_scale: float,
        k_output_scale: float,
        v_output_scale: float,
        out_input_scale: float,
        fc1_input_scale: float,
        fc2_input_scale: float,
    ) -> Self:
        """Quantize a float decoder layer with static scales.

        Args:
            module: A transformers `OPTDecoderLayer`.
            attn_input_scale: The scale of the attention's input.
            q_output_scale: The scale of `q_proj`'s output.
            k_output_scale: The scale of `k_proj`'s output.
            v_output_scale: The scale of `v_proj`'s output.
            out_input_scale: The scale of `out_proj`'s input.
            fc1_input_scale: The scale of `fc1`'s input.
            fc2_input_scale: The scale of `fc2`'s input.

        Returns:
            The int8 layer.
        """
        with torch.device("meta"):
            layer = cls(module.embed_dim, module.self_attn.num_heads, module.fc1.out_features)
        output_scales = q_output_scale, k_output_scale, v_output_scale, out_input_scale
        layer.self_attn = Int8OPTAttention.from_float(
            module.self_attn, attn_input_scale, *output_scales
        )
        layer.self_attn_layer_norm = LayerNormQ.from_float(
            module.self_attn_layer_norm, attn_input_scale
        )
        layer.final_layer_norm = LayerNormQ.from_float(module.final_layer_norm, fc1_input_scale)
        layer.fc1 = W8A8B8O8LinearReLU.from_float(module.fc1, fc1_input_scale, fc2_input_scale)
        layer.fc2 = W8A8BFP32OFP32Linear.from_float(module.fc2, fc2_input_scale)
        return layer


def _get_decoder_layers(model: nn.Module) -> Any:
    return next(
        submodule for submodule in model.modules() if isinstance(submodule, opt.OPTDecoder)
    ).layers


class _Int8LayersMixin(opt.OPTPreTrainedModel):
    """Replaces the decoder layers of the transformers OPT class that follows it in the MRO."""

    def __init__(self, config: Any) -> None:
        smoothquant.check_config(config)
        super().__init__(config)
        layers = _get_decoder_layers(self)
        for index in range(len(layers)):
            sizes = config.hidden_size, config.num_attention_heads, config.ffn_dim
            layers[index] = Int8OPTDecoderLayer(*sizes)
            layers[index].self_attn.layer_idx = index

    @classmethod
    def from_float(cls, module: Any, decoder_layer_scales: LayerScales) -> Self:
        """Quantize a float OPT model with static scales.

        Args:
            module: The float model. It is not modified.
            decoder_layer_scales: For each layer, the scale arguments of
                `Int8OPTDecoderLayer.from_float`, by name.

        Returns:
            The int8 model, which shares no tensor with `module`.
        """
        smoothquant.check_config(module.config)
        if len(decoder_layer_scales) != len(layers := _get_decoder_layers(module)):
            raise ValueError(
                f"There are scales for {len(decoder_layer_scales)} layers, but the model has "
                f"{len(layers)}. Calibrate this model."
            )
        replacements = {
            id(layer): Int8OPTDecoderLayer.from_float(layer, **scales)
            for layer, scales in zip(layers, decoder_layer_scales, strict=True)
        }
        model = copy.deepcopy(module, replacements)
        for submodule in model.modules():
            submodule.__class__ = INT8_CLASSES.get(type(submodule), type(submodule))
        return model.eval()


class Int8OPTDecoder(_Int8LayersMixin, opt.OPTDecoder):
    """transformers' `OPTDecoder` with int8 decoder layers.

    Args:
        config: An `OPTConfig`.
    """


class Int8OPTModel(_Int8LayersMixin, opt.OPTModel):
    """transformers' `OPTModel` with int8 decoder layers.

    Args:
        config: An `OPTConfig`.
    """


class Int8OPTForCausalLM(_Int8LayersMixin, opt.OPTForCausalLM):
    """transformers' `OPTForCausalLM` with int8 decoder layers.

    Args:
        config: An `OPTConfig`.
    """

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | PathLike[str],
        *,
        torch_dtype: Any = None,
        dtype: Any = None,
        device_map: Any = None,
    ) -> Any:
        """Load an int8 OPT checkpoint, in safetensors or pickle format.

        Args:
            pretrained_model_name_or_path: A hub name or a directory.
            torch_dtype: An alias of `dtype`.
            dtype: The dtype of the float tensors. None and "auto" mean float32.
            device_map: One device. None and "auto" mean the CPU.

        Returns:
            The model in eval mode.
        """
        checkpoint = Checkpoint(pretrained_model_name_or_path)
        if not smoothquant.is_smoothquant_checkpoint(checkpoint):
            raise FormatError(f"{checkpoint.name} holds no int8 OPT. Make one with from_float.")
        with no_init_weights():
            model = cls(cls.config_class.from_dict(remove_code_settings(checkpoint.config))).eval()
        model.tie_weights()
        tensors = checkpoint.tensors
        tied_head = {"lm_head.weight": tensors.get("model.decoder.embed_tokens.weight")}
        model.load_state_dict(tied_head | tensors if model.config.tie_word_embeddings else tensors)
        if (dtype := dtype or torch_dtype) not in (None, "auto"):
            model.to(FLOAT_DTYPES.get(dtype, dtype))
        return model if device_map in (None, "auto") else model.to(device_map)


INT8_CLASSES = {
    opt.OPTDecoder: Int8OPTDecoder,
    opt.OPTModel: Int8OPTModel,
    opt.OPTForCausalLM: Int8OPTForCausalLM,
}
