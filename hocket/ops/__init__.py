"""Fused operators as plain functions on torch tensors: Triton on a GPU, and torch on the CPU.

They run on the current stream and never wait, so `torch.compile` and CUDA graphs can hold them. docs/kernels.md is the
reference.
"""

from hocket.ops._activations import *  # noqa: F403
from hocket.ops._attention import *  # noqa: F403
from hocket.ops._caches import *  # noqa: F403
from hocket.ops._copies import *  # noqa: F403
from hocket.ops._experts import *  # noqa: F403
from hocket.ops._logits import *  # noqa: F403
from hocket.ops._norms import *  # noqa: F403
from hocket.ops._products import *  # noqa: F403
from hocket.ops._quantized import *  # noqa: F403
