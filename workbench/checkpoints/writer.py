"""wb.save. docs/format.md specifies what it writes."""

from os import PathLike
from pathlib import Path
from typing import Literal

from torch import Tensor, nn

from workbench.checkpoints import adapters, compressed_writer, schema, skeletons
from workbench.checkpoints import manifest as manifest_io
from workbench.checkpoints.slots import get_float_slots, join_name
from workbench.core.errors import FormatError, ModelError
from workbench.core.modules import unwrap_compiled
from workbench.core.torch_internals import is_view
from workbench.engines.packing import pack_nibbles
from workbench.layers.base import Int8Layer
from workbench.quantization.qat import FakeQuantizedLayer
from workbench.quantization.record import get_record


def _check_saveable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, FakeQuantizedLayer):
            raise ModelError("This model only simulates int8. Save what wb.convert makes of it.")
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise FormatError(
                f"{name or 'The model'!r} has extra state, which could need a pickle. Keep that "
                "state in buffers, or save the model's state_dict with torch.save."
            )


def save(
    model: nn.Module,
    folder: str | PathLike[str],
    *,
    format: Literal["workbench", "compressed-tensors"] = "workbench",
) -> None:
    """Write a quantized model to a directory. If this fails, a previous save there stays intact.

    Args:
        model: A quantized model, such as one from `wb.quantize`, `wb.convert` or `wb.load`.
        folder: The output directory, which is created if necessary.
        format: "workbench" holds any quantized model, independently of its engine.
            "compressed-tensors", for transformers and vLLM, holds a transformers language model
            and its tokenizer. `wb.load` reads both.

    Raises:
        WorkbenchError: If `format` cannot represent `model`, or `folder` cannot be written.
    """
    model = unwrap_compiled(model)
    record = get_record(model)
    _check_saveable(model)
    if format == compressed_writer.QUANT_METHOD:
        return compressed_writer.write_model(model, Path(folder).expanduser())
    if format != "workbench":
        raise FormatError(f"Unknown format {format!r}. Use 'workbench' or 'compressed-tensors'.")
    tensors: dict[str, Tensor] = {}
    first_names: dict[int, str] = {}
    aliases, int8_entries = {}, {}

    for name, layer in model.named_modules():
        if not isinstance(layer, Int8Layer):
            continue
        first_name = first_names.setdefault(id(layer.packed), name)
        tied_to = None if first_name == name else first_name
        geometry = schema.dump_geometry(layer.geometry)
        int8_entries[name] = schema.Int8LayerEntry(
            geometry, layer.scheme, layer.dtype_marker.dtype, tied_to
        )
        if tied_to is not None:
            continue
        state = layer.state_dict()
        if layer.scheme.weight_bits <= 4:
            state["weight"] = pack_nibbles(state["weight"].flatten())
        tensors.update({join_name(name, key): tensor.cpu() for key, tensor in state.items()})

    for name, (owner, key) in get_float_slots(model).items():
        tensor = getattr(owner, key)
        if (first_name := first_names.setdefault(id(tensor), name)) != name:
            aliases[name] = first_name
        else:
            # safetensors rejects views, which may share memory.
            owns_storage = tensor.untyped_storage().nbytes() == tensor.nbytes and not is_view(
                tensor
            )
            tensors[name] = tensor.detach().to("cpu", copy=not owns_storage).contiguous()

    adapter_kinds = {
        name: kind
        for name, module in model.named_modules()
        if (kind := adapters.get_adapter_kind(module))
    }
    manifest = schema.Manifest(
        record, int8_entries, aliases, adapter_kinds, skeletons.describe_model(model)
    )
    return manifest_io.write_checkpoint(
        Path(folder).expanduser(), schema.dump_manifest(manifest), tensors
    )
