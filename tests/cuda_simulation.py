"""A simulated GPU. Its tensors report that they are on CUDA and obey CUDA's rules, but are computed by the CPU.

torch's own fake tensors hold no values, so they stop at the first `nonzero`. These run a whole scan or adaptation.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)
PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
CROSS_DEVICE_FUNCTIONS = {
    "copy_",
    "data",
    "grad",
    "_has_compatible_shallow_copy_type",
    "expand_as",
    "view_as",
    "__deepcopy__",
}
BLOCKING_FUNCTIONS = {
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__"),
    *("nonzero", "unique", "unique_consecutive", "masked_select", "bincount"),
}
IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__iand__", "__ior__"}


def is_on_gpu(value):
    return isinstance(value, Tensor) and getattr(value.untyped_storage(), "is_on_gpu", False)


def find_tensors(value):
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in find_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


class SimulatedGPU(TorchFunctionMode):
    waits = 0  # How often the host would have waited for the device.
    operations = 0  # Calls that created a tensor on the device, or changed one there.

    def measure_cost(self, function):
        """Return the operations and the waits of calling `function`."""
        operations = self.operations
        waits = self.waits
        function()
        return self.operations - operations, self.waits - waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__self__.__name__ if function.__name__ in ("__get__", "__set__") else function.__name__
        tensors = find_tensors([*args, *kwargs.values()])
        uses_gpu = any(map(is_on_gpu, tensors))
        if name == "pin_memory":
            return args[0].clone()
        if name in ("to", "cpu", "cuda"):
            return self._move_tensor(name, args, kwargs)
        if uses_gpu and name in PROPERTIES:
            return PROPERTIES[name]
        if uses_gpu and name in ("numpy", "__array__"):
            raise TypeError("A CUDA tensor cannot become a NumPy array.")
        if uses_gpu:
            self._check_call(name, args, tensors)
        if name == "copy_":
            self.operations += is_on_gpu(args[0])
            return function(*args, **kwargs)
        if kwargs.get("device") is not None and name != "_parse_to":
            uses_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu"
        if uses_gpu and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} was given a CPU generator for CUDA.")
        result = function(*args, **kwargs)
        if not uses_gpu:
            return result
        if name == "as_tensor" and not is_on_gpu(result):
            result = result.clone()
        is_in_place = name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        self.operations += is_in_place or not all(map(is_on_gpu, find_tensors(result)))
        for tensor in find_tensors(result):
            tensor.untyped_storage().is_on_gpu = True
        return result

    def _check_call(self, name, args, tensors):
        self.waits += name in BLOCKING_FUNCTIONS
        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
            indices = find_tensors(args[1])
            self.waits += any(index.dtype == torch.bool for index in indices)
            tensors = [value for value in args[2:] if indices and isinstance(value, Tensor)]
        if name not in CROSS_DEVICE_FUNCTIONS and any(tensor.ndim and not is_on_gpu(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} was given tensors on both the CPU and CUDA.")

    def _move_tensor(self, name, args, kwargs):
        source = args[0]
        is_to_gpu = is_on_gpu(source) if name == "to" else name == "cuda"
        dtype = source.dtype
        for option in (*args[1:], *kwargs.values()):
            if isinstance(option, Tensor):
                is_to_gpu = is_on_gpu(option)
                dtype = option.dtype
            elif isinstance(option, str | torch.device):
                is_to_gpu = torch.device(option).type == "cuda"
            elif isinstance(option, torch.dtype):
                dtype = option
        self.waits += is_on_gpu(source) and not is_to_gpu
        needs_copy = is_to_gpu != is_on_gpu(source) or kwargs.get("copy", False)
        moved = source.to(dtype, copy=needs_copy, memory_format=kwargs.get("memory_format", torch.preserve_format))
        moved.untyped_storage().is_on_gpu = is_to_gpu
        self.operations += is_to_gpu and moved is not source
        return moved
