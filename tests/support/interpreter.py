"""Adapts Triton's interpreter, which runs the kernels' tests on a CPU: less repeated work, and one mended fault."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def adapt_interpreter():
    _skip_unused_overflow_checks()
    _patch_language_once_per_launch()
    _type_comparisons_as_booleans()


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
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    interpreter.InterpreterBuilder.binary_op = typed_binary_op


def _patch_language_once_per_launch():
    """Triton patches all of `triton.language` at every call of a device function, though a patch lasts the launch."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_if_new(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor, *args, **kwargs):
        patched_modules.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang = patch_language_if_new
    interpreter.GridExecutor.__call__ = launch_afresh
