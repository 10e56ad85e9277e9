"""Seeded random models with branches, shared tensors, shared layers, state and mutation."""

import random

import torch
from torch import nn
from torch.nn import functional

WIDTH = 16


def _concatenate_channels(model, step, a, b):
    return model.mixers[step % 2](torch.cat([a, b], model.channel_axis))


def _apply_pooling(model, step, a, b):
    if a.dim() != 4:
        return a.amax(1, keepdim=True) + b
    return functional.interpolate(functional.max_pool2d(a, 2), scale_factor=2)


def _write_through_view(model, step, a, b):
    result = model.layers[step](a)
    result.narrow(model.channel_axis, 0, WIDTH // 2).mul_(-1)
    return result


def _write_after_read(model, step, a, b):
    shared = model.layers[step](a)
    earlier_output = model.shared_layer(shared)
    return earlier_output + shared.relu_()


def _update_attribute(model, step, a, b):
    model.running_mean = 0.5 * model.running_mean + a.abs().mean()
    return a + model.running_mean


def _update_list(model, step, a, b):
    model.history.append(step)
    return a * (1 if len(model.history) % 3 else -1)


# Each takes the model, the index of the step, and two earlier tensors.
PURE_STEPS = {
    "layer": lambda model, step, a, b: model.layers[step](a),
    "relu": lambda model, step, a, b: model.layers[step](a).relu(),
    "gelu": lambda model, step, a, b: functional.gelu(model.layers[step](a)),
    "residual": lambda model, step, a, b: (model.layers[step](a) + b).relu(),
    "gate": lambda model, step, a, b: model.layers[step](a).sigmoid() * b,
    "epsilon": lambda model, step, a, b: (model.layers[step](a).sigmoid() + 1e-6).log(),
    "small": lambda model, step, a, b: model.layers[step](a * 0.05) * 20,
    "shared layer": lambda model, step, a, b: model.shared_layer(a) + model.shared_layer(4 * b),
    "flag branch": lambda model, step, a, b: model.layers[step](a if model.flag else -b),
    "size branch": lambda model, step, a, b: model.layers[step](a if a.shape[0] > 2 else -b),
    "attribute": lambda model, step, a, b: a * model.settings["gain"],
    "concatenate": _concatenate_channels,
    "pool": _apply_pooling,
    "write through view": _write_through_view,
    "write after read": _write_after_read,
}
IMPURE_STEPS = {
    "buffer state": lambda model, step, a, b: a * (1 - 2 * (model.counter.add_(1) % 2)),
    "attribute state": _update_attribute,
    "list state": _update_list,
    "write to input": lambda model, step, a, b: model.layers[step](a),
}


class RandomModel(nn.Module):
    """Even seeds take images, and odd ones take tokens. A third have an impure step."""

    def __init__(self, seed):
        super().__init__()
        generator, self.is_image_model = random.Random(seed), seed % 2 == 0
        self.channel_axis = 1 if self.is_image_model else -1
        kinds = generator.choices(list(PURE_STEPS), k=generator.randint(4, 8))
        self.impure_kind = None if seed % 3 else list(IMPURE_STEPS)[seed // 6 % len(IMPURE_STEPS)]
        if self.impure_kind:
            kinds.insert(generator.randrange(len(kinds)), self.impure_kind)
        # The first operand is the latest tensor, so every step reaches an output.
        self.steps = [(kind, generator.randint(0, index)) for index, kind in enumerate(kinds)]
        self.output_indices = [generator.randint(1, len(kinds)), len(kinds)]

        def build_layer(in_channels=WIDTH):
            if self.is_image_model:
                return nn.Conv2d(in_channels, WIDTH, 3, padding=1)
            return nn.Linear(in_channels, WIDTH)

        torch.manual_seed(seed)
        self.stem, self.shared_layer, self.head = (build_layer() for _ in range(3))
        self.layers = nn.ModuleList(build_layer() for _ in kinds)
        self.mixers = nn.ModuleList(build_layer(2 * WIDTH) for _ in range(2))
        self.flag, self.settings, self.history = True, {"gain": 1.5}, []
        self.counter, self.running_mean = nn.Buffer(torch.tensor(0)), torch.tensor(0.0)
        self.eval()

    def create_input(self, batch_size=4, length=8):
        if self.is_image_model:
            return torch.randn(batch_size, WIDTH, 8, 8)
        return torch.randn(batch_size, length, WIDTH)

    def forward(self, x):
        tensors = [self.stem(x.mul_(-1) if self.impure_kind == "write to input" else x)]
        for index, (kind, operand_index) in enumerate(self.steps):
            tensors.append(
                (PURE_STEPS | IMPURE_STEPS)[kind](self, index, tensors[-1], tensors[operand_index])
            )
        first, last = (tensors[index] for index in self.output_indices)
        return self.head(first), self.head(last) if len(self.steps) % 2 else last
