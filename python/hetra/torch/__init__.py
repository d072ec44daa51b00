"""Hetra for PyTorch. Importing this registers the torch.distributed back end "hetra", and the
operators of torch.ops.hetra. The first import compiles them for the installed PyTorch.
"""

import _hetra_torch_plugin
from hetra.torch._group import ProcessGroup
from hetra.torch._operator import ORDER, allreduce_fusion

__all__ = ["ORDER", "ProcessGroup", "allreduce_fusion"]

_hetra_torch_plugin.register_backend()
_hetra_torch_plugin.replace_backends()
