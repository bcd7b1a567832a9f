"""The kernel that EAGLE and MTP layers have in common. It runs in workers/drafters/next_token.py."""

from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices


def next_token_kernels() -> KernelChoices:
    return {"norm_and_join": [KernelChoice("norm_and_join", "two norms and their concatenation in one pass")]}
