"""MobileNetV3-Large (Howard et al., 2019), under the tensor names of timm's checkpoint."""

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

CHECKPOINT = "timm/mobilenetv3_large_100.ra_in1k"
STRIDED_STAGES, FIRST_HARDSWISH_STAGE = (1, 2, 3, 5), 3


class ConvNormModule(nn.Module):
    """The convolutions and batch norms under one prefix, sized from their weights."""

    def __init__(self, state_dict, prefix, stride=1, activation=functional.hardswish):
        super().__init__()
        self.activation = activation
        for key, weight in state_dict.items():
            name, _, tensor_name = key.removeprefix(prefix).partition(".")
            if not key.startswith(prefix) or tensor_name != "weight" or name == "classifier":
                continue
            if weight.dim() == 1:
                self.add_module(name, nn.BatchNorm2d(len(weight)))
                continue
            out_channels, group_channel_count, kernel_size, _ = weight.shape
            groups = out_channels if group_channel_count == 1 else 1
            has_bias = f"{prefix}{name}.bias" in state_dict
            conv_stride = stride if kernel_size > 1 else 1
            in_channels, padding = group_channel_count * groups, kernel_size // 2
            conv = nn.Conv2d(
                in_channels, out_channels, kernel_size, conv_stride, padding, 1, groups, has_bias
            )
            self.add_module(name, conv)


class SqueezeExcitation(ConvNormModule):
    def forward(self, x):
        squeezed = self.conv_reduce(x.mean((2, 3), keepdim=True)).relu()
        return x * functional.hardsigmoid(self.conv_expand(squeezed))


class InvertedResidualBlock(ConvNormModule):
    def __init__(self, state_dict, stage, index):
        prefix, stride = f"blocks.{stage}.{index}.", 1 + (index == 0 and stage in STRIDED_STAGES)
        is_hardswish = stage >= FIRST_HARDSWISH_STAGE
        activation = functional.hardswish if is_hardswish else functional.relu
        super().__init__(state_dict, prefix, stride, activation)
        has_se = f"{prefix}se.conv_reduce.weight" in state_dict
        self.se = SqueezeExcitation(state_dict, f"{prefix}se.") if has_se else nn.Identity()

    def forward(self, x):
        if hasattr(self, "conv"):
            return self.activation(self.bn1(self.conv(x)))
        if hasattr(self, "conv_pwl"):
            y = self.activation(self.bn1(self.conv_pw(x)))
            y = self.bn3(self.conv_pwl(self.se(self.activation(self.bn2(self.conv_dw(y))))))
        else:
            y = self.bn2(self.conv_pw(self.activation(self.bn1(self.conv_dw(x)))))
        return x + y if x.shape == y.shape else y


class MobileNetV3(ConvNormModule):
    def __init__(self):
        state_dict = load_file(hf_hub_download(CHECKPOINT, "model.safetensors"))
        super().__init__(state_dict, "", stride=2)
        self.blocks = nn.Sequential()
        for stage, block_count in enumerate((1, 2, 3, 4, 2, 3, 1)):
            blocks = (InvertedResidualBlock(state_dict, stage, i) for i in range(block_count))
            self.blocks.append(nn.Sequential(*blocks))
        self.classifier = nn.Linear(1280, 1000)
        self.load_state_dict(state_dict)

    def forward(self, x):
        x = self.blocks(self.activation(self.bn1(self.conv_stem(x))))
        return self.classifier(self.activation(self.conv_head(x.mean((2, 3), True))).flatten(1))
