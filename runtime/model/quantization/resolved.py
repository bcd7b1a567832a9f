"""Which of a model's matrices are quantized, and how, as plain data."""

from msgspec import Struct

from hocket.runtime.model.quantization.schemes import Scheme


class Quantization(Struct, frozen=True):
    """A config's patterns, resolved to names. A module is named as its tensor is, without ".weight"."""

    name: str  # A description for people to read.
    usual: Scheme | None  # The scheme of every module that `unusual` does not list.
    unusual: tuple[tuple[Scheme | None, frozenset[str]], ...] = ()
    skipped: frozenset[str] = frozenset()  # The modules that the config's skip list names.

    @property
    def schemes(self) -> list[Scheme]:
        every = [self.usual, *(scheme for scheme, _ in self.unusual)]
        return [scheme for scheme in every if scheme]

    def scheme(self, module: str) -> Scheme | None:
        """The scheme that the config gives a module."""
        return None if module in self.skipped else self.stored_scheme(module)

    def stored_scheme(self, module: str) -> Scheme | None:
        """How to read a module if its tensors turn out to be quantized.

        This ignores the skip list, because tools spell those lists too loosely to rely on.
        """
        return next((scheme for scheme, modules in self.unusual if module in modules), self.usual)
