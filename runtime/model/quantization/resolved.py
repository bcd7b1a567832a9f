"""Which of a model's matrices are quantized, and how, as plain data."""

from msgspec import Struct

from hocket.runtime.model.quantization.schemes import Scheme


class Quantization(Struct, frozen=True):
    """A module is named as its tensor is, without ".weight". A config's patterns are already resolved to names."""

    name: str  # for people
    usual: Scheme | None
    unusual: tuple[tuple[Scheme | None, frozenset[str]], ...] = ()
    skipped: frozenset[str] = frozenset()

    def scheme(self, module: str) -> Scheme | None:
        """What the config says of a module."""
        return None if module in self.skipped else self.stored_scheme(module)

    def stored_scheme(self, module: str) -> Scheme | None:
        """How to read a module if its tensors are quantized. Tools spell skip lists too loosely to decide that."""
        return next((scheme for scheme, modules in self.unusual if module in modules), self.usual)
