"""A fake device for a machine with no GPU. Importing this changes torch for the entire process.

Its tensors wrap CPU tensors. As on a GPU, they cannot mix with CPU tensors or convert to arrays.
"""

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_setup_privateuseone_for_python_backend("fake_gpu")
torch.fake_gpu.get_amp_supported_dtype = lambda: [torch.bfloat16]
torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(device=...) reaches the mode
DEVICE = torch.device("fake_gpu", 0)
OPS_WITH_CPU_INDICES = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


class FakeDeviceTensor(torch.Tensor):
    acts_as_plain_tensor = True
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, cpu_tensor):
        layout = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=cpu_tensor.dtype, device=DEVICE
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    def __repr__(self):
        return f"FakeDeviceTensor({self.cpu_tensor})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), copy)

    def data_ptr(self):
        return self.cpu_tensor.data_ptr()

    def tolist(self):
        return self.cpu_tensor.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("Use Tensor.cpu() to copy the tensor to host memory first.")
        return self.cpu_tensor.numpy(force=True)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch_op(func, args, kwargs or {})


def _dispatch_op(func, args, kwargs):
    tensors = [tensor for tensor in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(tensor)]
    has_device_input = any(isinstance(tensor, FakeDeviceTensor) for tensor in tensors)
    target_device = kwargs.get("device")
    if not has_device_input and (target_device is None or target_device.type != DEVICE.type):
        return func(*args, **kwargs)
    if func.overloadpacket in OPS_WITH_CPU_INDICES:
        tensors = [args[0], *args[2:3]]
    cpu_inputs = [
        tensor for tensor in tensors if not isinstance(tensor, FakeDeviceTensor) and tensor.dim()
    ]
    if has_device_input and cpu_inputs and func is not aten.copy_.default:
        raise RuntimeError(f"{func} expected all tensors to be on the same device")
    cpu_args, cpu_kwargs = pytree.tree_map_only(
        FakeDeviceTensor, lambda tensor: tensor.cpu_tensor, (args, kwargs)
    )
    if target_device is not None and target_device.type == DEVICE.type:
        cpu_kwargs["device"] = torch.device("cpu")
    result = func(*cpu_args, **cpu_kwargs)
    if (target_device is not None and target_device.type != DEVICE.type) or (
        func is aten.copy_.default and not isinstance(args[0], FakeDeviceTensor)
    ):
        return result
    result = pytree.tree_map_only(torch.Tensor, FakeDeviceTensor, result)
    if torch.Tag.inplace_view in func.tags:
        return return_and_correct_aliasing(func, args, kwargs, result)
    return args[0] if func._schema.name.endswith("_") else result


class FakeDeviceMode(TorchDispatchMode):
    """Intercepts factory functions, which a tensor subclass cannot do."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch_op(func, args, kwargs or {})


if __name__ == "__main__":
    from tests.cuda import workflows
    from tests.cuda.gpus import FOUR_SM_H100
    from workbench.engines.cuda import gpu, ops

    gpu.DEVICE_TYPE = DEVICE.type
    gpu.get_unavailable_reason = lambda device: ""
    gpu.get_gpu_properties = lambda device: FOUR_SM_H100
    ops._require_one_gpu = lambda *_: None  # operators receive the unwrapped CPU tensors
    with FakeDeviceMode():
        for workflow in workflows.WORKFLOWS:
            workflow(DEVICE)
