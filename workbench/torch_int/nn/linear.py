"""Linear layers, named for the bits of their Weights, Activations, Bias and Output."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from workbench.layers.buffers import FixedDtypeModule
from workbench.torch_int import _CUDA as kernels
from workbench.torch_int._CUDA import Scalar
from workbench.torch_int.functional import quantization
from workbench.torch_int.functional.quantization import quantize_per_tensor_absmax


def _get_bias_or_zeros(module: nn.Linear) -> Tensor:
    if module.bias is None:
        return module.weight.new_zeros(module.out_features)
    return module.bias.detach()


def _select_option(options: dict[str, Any], parameter_name: str, key: str) -> Any:
    if key not in options:
        raise ValueError(f"{parameter_name} must be one of {list(options)}, not {key!r}.")
    return options[key]


class _LinearBase(FixedDtypeModule):
    bias_dtype: ClassVar[torch.dtype]
    weight: Tensor
    bias: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        weight = torch.randint(-127, 127, (out_features, in_features), dtype=torch.int8)
        self.register_buffer("weight", weight)
        self.register_buffer("bias", torch.zeros(1, out_features, dtype=self.bias_dtype))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Constructors declare a bias of [1, n], while from_float makes one of [n].
        bias = state_dict.get(f"{prefix}bias")
        if bias is not None and self.bias is not None and bias.numel() == self.bias.numel():
            state_dict[f"{prefix}bias"] = bias.reshape(self.bias.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _RequantizingLinear(_LinearBase):
    """Computes `a * accumulators + b * bias`, rounded to `bias_dtype`."""

    a: Tensor
    b: Tensor

    def __init__(
        self, in_features: int, out_features: int, alpha: float = 1.0, beta: float = 1.0
    ) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("a", torch.tensor(float(alpha)))
        self.register_buffer("b", torch.tensor(float(beta)))

    @staticmethod
    def _quantize_bias(bias: Tensor) -> tuple[Tensor, Tensor]:
        return quantize_per_tensor_absmax(bias)

    @classmethod
    def from_float(cls, module: nn.Linear, input_scale: Scalar, output_scale: Scalar) -> Self:
        """Quantize the weight and bias of a float layer per tensor.

        Args:
            module: The float layer. It is not modified.
            input_scale: The scale of the int8 input.
            output_scale: The scale of the output.

        Returns:
            The quantized layer.
        """
        with torch.device("meta"):
            layer = cls(module.in_features, module.out_features)
        layer.weight, weight_scale = quantize_per_tensor_absmax(module.weight)
        layer.bias, bias_scale = cls._quantize_bias(_get_bias_or_zeros(module))
        layer.a, layer.b = input_scale * weight_scale / output_scale, bias_scale / output_scale
        return layer


class W8A8B8O8Linear(_RequantizingLinear):
    """A linear layer with int8 input, weight, bias and output.

    Args:
        in_features: The size of each input row.
        out_features: The size of each output row.
        alpha: The scale of the accumulators.
        beta: The scale of the bias.
    """

    bias_dtype = torch.int8

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear_a8_w8_b8_o8(x, self.weight, self.bias, self.a, self.b)


class W8A8B8O8LinearReLU(_RequantizingLinear):
    """A linear layer and ReLU, with int8 input, weight, bias and output.

    Args:
        in_features: The size of each input row.
        out_features: The size of each output row.
        alpha: The scale of the accumulators.
        beta: The scale of the bias.
    """

    bias_dtype = torch.int8

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear_relu_a8_w8_b8_o8(x, self.weight, self.bias, self.a, self.b)


class W8A8B32O32Linear(_RequantizingLinear):
    """A linear layer with int8 input and weight, and int32 bias and output.

    Args:
        in_features: The size of each input row.
        out_features: The size of each output row.
        alpha: The scale of the accumulators.
        beta: The scale of the bias.
    """

    bias_dtype = torch.int32
    fixed_dtype_buffers = ("b",)  # it would underflow in float16

    @staticmethod
    def _quantize_bias(bias: Tensor) -> tuple[Tensor, Tensor]:
        scale = bias.float().abs().max() / (2**31 - 1)
        return kernels.to_int32(bias.float() / scale.where(scale != 0, 1)), scale

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear_a8_w8_b32_o32_with_scaling(x, self.weight, self.bias, self.a, self.b)


class W8A8B32O32LinearWithoutScaling(_LinearBase):
    """A linear layer that returns its int32 accumulators plus an int32 bias.

    Args:
        in_features: The size of each input row.
        out_features: The size of each output row.
    """

    bias_dtype = torch.int32

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear_a8_w8_b32_o32(x, self.weight, self.bias)


class W8A8BFP32OFP32Linear(_LinearBase):
    """A linear layer with int8 input and weight, and float32 bias and output.

    Args:
        in_features: The size of each input row.
        out_features: The size of each output row.
        alpha: The scale of the accumulators.
        beta: Unused, as in torch-int.
    """

    bias_dtype = torch.float32
    fixed_dtype_buffers = ("bias",)
    a: Tensor

    def __init__(
        self, in_features: int, out_features: int, alpha: float = 1.0, beta: float = 1.0
    ) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("a", torch.tensor(float(alpha)))

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear_a8_w8_bfp32_ofp32(x, self.weight, self.bias.float(), self.a, 1)

    @classmethod
    def from_float(cls, module: nn.Linear, input_scale: Scalar) -> Self:
        """Quantize the weight of a float layer per tensor.

        Args:
            module: The float layer. It is not modified.
            input_scale: The scale of the int8 input.

        Returns:
            The quantized layer.
        """
        with torch.device("meta"):
            layer = cls(module.in_features, module.out_features)
        layer.weight, weight_scale = quantize_per_tensor_absmax(module.weight)
        layer.bias = _get_bias_or_zeros(module).to(torch.float32, copy=True)
        layer.a = input_scale * weight_scale
        return layer


class W8A16Linear(_LinearBase):
    """A weight-only int8 layer. As in torch-int, the GEMM runs in the input's float dtype.

    Args:
        in_features: The size of each input row.
        out_features: The size of each output row.
        bias: Whether the layer has a bias.
    """

    bias_dtype = torch.float16
    weight_scales: Tensor

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features)
        self.register_buffer("weight_scales", torch.ones(out_features, dtype=torch.float16))
        if not bias:
            self.register_buffer("bias", None)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * self.weight_scales.reshape(-1, 1).to(x.dtype)
        bias = None if self.bias is None else self.bias.flatten().to(x.dtype)
        return functional.linear(x, weight, bias)

    def _copy_from_float(self, module: nn.Linear, weight_quant: str) -> Self:
        quantizers = {
            "per_channel": quantization.quantize_weight_per_channel_absmax,
            "per_tensor": quantize_per_tensor_absmax,
        }
        self.weight, scales = _select_option(quantizers, "weight_quant", weight_quant)(
            module.weight
        )
        self.weight_scales = scales.flatten().expand(self.out_features).clone()
        if module.bias is not None:
            self.bias = module.bias.detach().to(torch.float16, copy=True)
        return self

    @classmethod
    def from_float(cls, module: nn.Linear, weight_quant: str = "per_channel") -> Self:
        """Quantize the weight of a float layer.

        Args:
            module: The float layer. It is not modified.
            weight_quant: The granularity of the weight scales: "per_channel" or "per_tensor".

        Returns:
            The quantized layer.
        """
        layer = cls(module.in_features, module.out_features, module.bias is not None)
        return layer._copy_from_float(module, weight_quant)


class W8FakeA8Linear(W8A16Linear):
    """A `W8A16Linear` that fake-quantizes its input. The GEMM runs in float.

    Args:
        in_features: The size of each input row.
        out_features: The size of each output row.
        bias: Whether the layer has a bias.
        act_quant: The granularity of the input scales: "per_token" or "per_tensor".
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, act_quant: str = "per_token"
    ) -> None:
        super().__init__(in_features, out_features, bias)
        quantizers = {
            "per_token": quantization.fake_quantize_activation_per_token_absmax,
            "per_tensor": quantization.fake_quantize_activation_per_tensor_absmax,
        }
        self.activation_fake_quantizer = _select_option(quantizers, "act_quant", act_quant)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.activation_fake_quantizer(x))

    @classmethod
    def from_float(cls, module: nn.Linear, act_quant: str = "per_token") -> Self:
        """Quantize the weight of a float layer per channel.

        Args:
            module: The float layer. It is not modified.
            act_quant: The granularity of the input scales: "per_token" or "per_tensor".

        Returns:
            The quantized layer.
        """
        layer = cls(module.in_features, module.out_features, module.bias is not None, act_quant)
        return layer._copy_from_float(module, "per_channel")
