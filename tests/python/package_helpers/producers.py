"""Stand-ins for other libraries' tensors, over the memory of any DLPack tensor."""

import ctypes
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_int, c_int32, c_uint32, c_void_p, py_object

api = ctypes.pythonapi
new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", api))
open_capsule = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", api))
rename_capsule = PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", api))
USED, TABLE = b"used_dltensor_versioned", b"dlpack_exchange_api"


class Producer:
    """Has only __dlpack__, and notes the streams that it is given."""

    def __init__(self, tensor):
        self.tensor, self.streams = tensor, []

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        return self.tensor.__dlpack__(stream=stream, max_version=max_version)


class LegacyProducer(Producer):
    """From before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)


@PYFUNCTYPE(c_int, py_object, POINTER(c_void_p))
def take_managed(exchanger, managed):
    capsule = exchanger.capsules.pop()
    managed[0] = open_capsule(capsule, b"dltensor_versioned")
    return rename_capsule(capsule, USED)


@PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))
def tell_stream(device_type, device_id, stream):
    stream[0] = Exchanger.stream.native_handle
    return 0


class Table(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("older", c_void_p),
        ("allocate", c_void_p),
        ("managed_from_object", type(take_managed)),
        ("managed_to_object", c_void_p),
        ("describe_object", c_void_p),
        ("current_stream", type(tell_stream)),
    )


class Exchanger:
    """Has only the exchange table, which orders nothing, and a current stream as PyTorch does."""

    stream = None
    table = Table((1, 3), managed_from_object=take_managed, current_stream=tell_stream)
    __dlpack_c_exchange_api__ = new_capsule(ctypes.addressof(table), TABLE, None)

    def __init__(self, tensor):
        self.capsules = [tensor.__dlpack__(max_version=(1, 1)) for _ in range(4)]


class TorchLike(Exchanger):
    """Passes for one of PyTorch's."""

    __torch_dispatch__ = len

    def is_neg(self):
        return False

    def storage_offset(self):
        return 0
