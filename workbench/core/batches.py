"""A batch is a tensor, a tuple of arguments or a mapping of keyword arguments."""

import copy
import inspect
from annotationlib import Format
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from workbench.core.errors import DataError, WorkbenchError, make_gpu_memory_error
from workbench.core.model_state import preserve_state
from workbench.core.modules import unwrap_compiled
from workbench.core.progress import get_length, track_progress
from workbench.core.torch_internals import pytree

Batch = Any
Batches = Iterable[Batch]


def iter_batches(batches: Batches, label: str) -> Iterator[Batch]:
    """Yield copies, since a loader may reuse its buffers. One tensor or mapping is one batch."""
    if isinstance(batches, Tensor | Mapping | PackedSequence):
        batches = [batches]
    if isinstance(batches, str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise DataError(
            f"{label} needs an iterable of batches, not a {type(batches).__name__}. "
            "Pass a list of model inputs, such as [tokenizer(text, return_tensors='pt')]."
        )
    is_empty = True
    for batch in track_progress(batches, label, get_length(batches)):
        is_empty = False
        yield copy_batch(batch)
    if is_empty:
        raise DataError(
            f"{label} got no batches: the data is empty, or is a generator that was already "
            "used up. Pass at least one batch of real inputs."
        )


def copy_batch(batch: Batch) -> Batch:
    """Return a deep copy of `batch` that preserves aliasing between its arguments."""
    copies: dict[int, Any] = {}

    def copy_leaf(leaf: Any) -> Any:
        if id(leaf) not in copies:
            if isinstance(leaf, Tensor):
                copies[id(leaf)] = leaf.detach().clone()
            else:
                with suppress(TypeError, RuntimeError):  # such as a lock, which is passed uncopied
                    copies[id(leaf)] = copy.deepcopy(leaf, copies)
        return copies.get(id(leaf), leaf)

    return pytree.tree_map(copy_leaf, dict(batch) if isinstance(batch, Mapping) else batch)


def get_holdout_start(batch_count: int) -> int:
    """Return the start index of the last quarter of batches, which calibration excludes."""
    return batch_count - max(1, batch_count // 4)


def unpack_arguments(model: nn.Module, batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if isinstance(batch, list) and len(batch) == 2 and _has_single_parameter(model):
        return (batch[0],), {}  # a DataLoader's [inputs, labels]
    if isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence):
        return tuple(batch), {}
    return (batch,), {}


def get_forward_parameters(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `module.forward`, whose annotations may name undefined types."""
    return inspect.signature(module.forward, annotation_format=Format.FORWARDREF).parameters


def _has_single_parameter(model: nn.Module) -> bool:
    model = unwrap_compiled(model)  # fused and compiled models take *args
    parameters = list(get_forward_parameters(model).values())
    return len(parameters) == 1 and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL


def get_named_arguments(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """Return the arguments in `batch` by their parameter names in `model.forward`."""
    args, kwargs = unpack_arguments(model, batch)
    return dict(zip(get_forward_parameters(model), args, strict=False)) | kwargs


def run_model(model: nn.Module, batch: Batch, index: int = 0) -> Any:
    """Call `model` on a copy of `batch`. An error message names the batch by `index`."""
    args, kwargs = unpack_arguments(model, copy_batch(batch))
    try:
        with torch.no_grad():
            return model(*args, **kwargs)
    except WorkbenchError:
        raise
    except torch.OutOfMemoryError as error:
        raise make_gpu_memory_error(error) from error
    except Exception as error:
        description = pytree.tree_map(
            _describe_value, kwargs or (args[0] if len(args) == 1 else args)
        )
        raise DataError(
            f"The model rejected batch {index}, {description}: {type(error).__name__}: {error}\n"
            "Each batch must be what the model is called with: a tensor, a tuple of arguments "
            "or a mapping of keyword arguments."
        ) from error


def move_batch(batch: Batch, device: torch.device | str | None) -> Batch:
    tree = dict(batch) if isinstance(batch, Mapping) else batch
    return pytree.tree_map_only(Tensor, lambda x: x.to(device), tree)


def count_samples(batch: Batch) -> int:
    """Return the length of the first non-scalar tensor in `batch`, or 1 if it has none."""
    leaves = pytree.tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()), 1)


def _describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return type(value).__name__


def get_main_output(output: Any, batch: Batch = None) -> Tensor | None:
    """Return the first float tensor in `output`, preferably non-scalar, without padding tokens."""
    tensor = find_first_float_tensor(output)
    mask = None if tensor is None else get_token_mask(output, batch, tensor)
    return tensor if tensor is None or mask is None else tensor[mask]


def find_first_float_tensor(output: Any) -> Tensor | None:
    leaves = pytree.tree_leaves(output)
    float_tensors = [
        leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()
    ]
    return next(
        (leaf for leaf in float_tensors if leaf.dim()), float_tensors[0] if float_tensors else None
    )


def get_token_mask(
    model_output: Any, batch: Batch, output: Tensor, is_encoder_output: bool = False
) -> Tensor | None:
    """Return a mask that is False at padding tokens, or None if `output` has no token axis.

    `output` is one tensor of `model_output`.
    """
    if output.dim() < 3 or not isinstance(batch, Mapping):
        return None
    is_decoder_output = not is_encoder_output and (
        "decoder_input_ids" in batch or hasattr(model_output, "encoder_last_hidden_state")
    )
    mask = batch.get("decoder_attention_mask" if is_decoder_output else "attention_mask")
    if is_decoder_output and mask is None and isinstance(labels := batch.get("labels"), Tensor):
        mask = labels >= 0
    return mask != 0 if isinstance(mask, Tensor) and mask.shape == output.shape[:2] else None


@contextmanager
def use_eval_mode(*models: nn.Module) -> Iterator[None]:
    """Put `models` in eval mode, then restore the mode and state of each module on exit."""
    with preserve_state(*models):
        for model in models:
            for module in model.modules():
                module.training = False
        yield
