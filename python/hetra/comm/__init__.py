"""Groups, their collectives, and the fused all-reduce under FlashInfer's names."""

from hetra._core import Receipt, Transfer, allreduce_fusion, team_stream
from hetra.comm import mnnvl
from hetra.comm._clique import Clique
from hetra.comm._group import Communicator, Group, GroupId, GroupOptions
from hetra.comm._transport import ThreadedTransport, Transport
from hetra.comm._workspace import (
    AllReduceFusionContext,
    AllReduceFusionPattern,
    AllReduceFusionWorkspace,
    QuantizationSFLayout,
    Workspace,
    create_allreduce_fusion_workspace,
)

__all__ = [
    "AllReduceFusionContext",
    "AllReduceFusionPattern",
    "AllReduceFusionWorkspace",
    "Clique",
    "Communicator",
    "Group",
    "GroupId",
    "GroupOptions",
    "QuantizationSFLayout",
    "Receipt",
    "ThreadedTransport",
    "Transfer",
    "Transport",
    "Workspace",
    "allreduce_fusion",
    "create_allreduce_fusion_workspace",
    "mnnvl",
    "team_stream",
]
