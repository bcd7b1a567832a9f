"""Compiles kernel variants without a GPU, and leaves out the slow last stages where they would show nothing new."""

import re
from unittest import mock

from triton._C.libtriton import llvm
from triton.backends.nvidia.compiler import CUDABackend


class _StoppedAtLLVM(Exception):
    """Ends a compilation before Triton can put the unfinished variant into its cache."""

    def __init__(self, llvm_ir, shared_bytes):
        self.llvm_ir = llvm_ir
        self.shared_bytes = shared_bytes


def instructions_in(llvm_ir):
    """The intrinsics, and the PTX instructions of inline assembly. These are what a chip may lack."""
    intrinsics = re.findall(r"^declare .*@(llvm\.[\w.]+)", llvm_ir, re.MULTILINE)
    assembly = set(re.findall(r' asm (?:sideeffect )?"([^"]*)"', llvm_ir))
    return {*intrinsics, *re.findall(r"[a-z]\w*(?:\.[\w:]+)+", " ".join(assembly))}


class Compiler:
    """Lowers every variant to LLVM IR, which fixes its shared memory.

    LLVM's optimizer and ptxas take most of the time. Without `assemble_all`, they get only the first variant of each
    kernel, and each variant with an instruction that they have not had yet.
    """

    def __init__(self, assemble_all):
        self._assemble_all = assemble_all
        self._assembled = set()  # It holds names of kernels and of instructions.

    def describe(self, variant):
        kernel, specialization = variant
        optimize_module = llvm.optimize_module
        make_ptx = CUDABackend.make_ptx
        assemble = True

        def optimize_if_new(module, *arguments):
            nonlocal assemble
            assemble = self._assemble_all or self._note_if_new({kernel.__name__, *instructions_in(str(module))})
            if assemble:
                optimize_module(module, *arguments)

        def make_ptx_if_new(backend, llvm_ir, metadata, *arguments):
            if not assemble:
                raise _StoppedAtLLVM(llvm_ir, metadata["shared"])
            return make_ptx(backend, llvm_ir, metadata, *arguments)

        with (
            mock.patch.object(llvm, "optimize_module", optimize_if_new),
            mock.patch.object(CUDABackend, "make_ptx", make_ptx_if_new),
        ):
            try:
                compiled = kernel.preload(specialization)
                code = compiled.asm["ptx"]
                shared_bytes = compiled.metadata.shared
            except _StoppedAtLLVM as stopped:
                code = stopped.llvm_ir
                shared_bytes = stopped.shared_bytes
        return dict(name=kernel.__name__, shared=shared_bytes, waits="griddepcontrol.wait" in code, assembled=assemble)

    def _note_if_new(self, names):
        is_new = not names <= self._assembled
        self._assembled |= names
        return is_new
