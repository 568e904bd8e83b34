"""The primitives that the models are built from.

Each is defined by a reference implementation in torch, for any device and dtype, and has a fused Numba kernel for
float32 on the CPU. Tests compare the two.
"""

from .attention import attend
from .mlp import apply_mlp
from .perception import perceive
from .update import update
from .vote import compute_regional_vote

__all__ = ["apply_mlp", "attend", "compute_regional_vote", "perceive", "update"]
