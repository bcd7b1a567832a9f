"""Adapts Triton's interpreter, which runs the kernels' tests on a CPU: less repeated work, and one mended fault.

The interpreter spends most of its time on types, which it derives and checks anew at every operation. Here Triton
still derives and checks each combination of types, but only when it first meets it.
"""

import dataclasses
import functools
from types import SimpleNamespace

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def adapt_interpreter():
    _skip_unused_overflow_checks()
    _patch_language_once()
    _type_comparisons_as_booleans()
    _remember_numpy_dtypes()
    _remember_block_types()
    _remember_tensor_shapes()
    _remember_operand_types()


def _skip_unused_overflow_checks():
    """Triton repeats each integer operation in 64 bits for an assertion, and drops the assertion unless it debugs."""
    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _type_comparisons_as_booleans():
    """The interpreter gives a comparison the type of its operands. Triton 3.9 then refuses a scalar one in a mask."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed_binary_op(builder, lhs, rhs, op):
        result = binary_op(builder, lhs, rhs, op)
        if result.data.dtype.kind == "b":
            result.dtype = tl.int1
        return result

    interpreter.InterpreterBuilder.binary_op = typed_binary_op


def _patch_language_once():
    """Triton patches all of `triton.language` at every launch and every call of a device function.

    It undoes the patches after a launch, for the sake of the compiler, which this process never runs.
    """
    patch_language = interpreter._patch_lang
    patched_modules = set()
    nothing_to_undo = SimpleNamespace(restore=lambda: None)

    def patch_language_if_new(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            patch_language(function)
        return nothing_to_undo

    interpreter._patch_lang = patch_language_if_new


def _remember_numpy_dtypes():
    """Triton builds a table of all dtypes for each lookup."""
    look_up = interpreter._get_np_dtype
    numpy_dtypes = {}

    def numpy_dtype(triton_type):
        name = triton_type.name
        if name not in numpy_dtypes:
            numpy_dtypes[name] = look_up(triton_type)
        return numpy_dtypes[name]

    interpreter._get_np_dtype = numpy_dtype


def _remember_block_types():
    """Block types never change, so equal ones share their attributes."""
    initialize = tl.block_type.__init__
    attributes = {}

    def initialize_once(block_type, element_ty, shape):
        key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
        if key in attributes:
            block_type.__dict__ = attributes[key]
        else:
            initialize(block_type, element_ty, shape)
            attributes[key] = block_type.__dict__

    tl.block_type.__init__ = initialize_once


def _remember_tensor_shapes():
    """All attributes of a tensor follow from its type, except for the handle that holds its values."""
    initialize = tl.tensor.__init__
    attributes = {}

    def initialize_once(tensor, handle, type):
        if type.name not in attributes:
            initialize(tensor, None, type)
            attributes[type.name] = tensor.__dict__
        tensor.__dict__ = attributes[type.name].copy()
        tensor.handle = handle

    tl.tensor.__init__ = initialize_once


def _remember_operand_types():
    """Before a binary operation, Triton casts both operands to one dtype and broadcasts them to one shape.

    Once it has accepted a pair, the same casts are repeated without the checks, and NumPy is left to broadcast.
    """
    check_operands = TritonSemantic.binary_op_type_checking_impl
    checked_types = {}

    def identify(operand):
        """The value of a Python number matters, since Triton checks its range."""
        return operand.type.name if isinstance(operand, tl.tensor) else (type(operand), repr(operand))

    def convert(semantic, operand, checked_type):
        if not isinstance(operand, tl.tensor):
            operand = semantic.scalar_constant(operand, checked_type.scalar)
        elif operand.type.name == checked_type.name:
            return operand
        elif operand.dtype.name != checked_type.scalar.name:
            operand = semantic.cast(operand, checked_type.scalar)
        return tl.tensor(operand.handle, checked_type)

    @functools.wraps(check_operands)
    def check_operands_once(semantic, lhs, rhs, *rules, **named_rules):
        key = (identify(lhs), identify(rhs), *rules, *named_rules.items())
        if key not in checked_types:
            lhs, rhs = check_operands(semantic, lhs, rhs, *rules, **named_rules)
            checked_types[key] = (lhs.type, rhs.type)
            return lhs, rhs
        lhs_type, rhs_type = checked_types[key]
        return convert(semantic, lhs, lhs_type), convert(semantic, rhs, rhs_type)

    TritonSemantic.binary_op_type_checking_impl = check_operands_once
