"""Whether a head that config.json calls tied really is. As in transformers, a stored head that differs is used."""

from collections.abc import Mapping

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.files.headers import StoredTensor
from hocket.runtime.model.shape import ModelShape

_MATRIX_SUFFIXES = ("weight", "qweight", "weight_packed")
_BYTES_COMPARED_AT_ONCE = 2**20

# A checkpoint's tensors, by the text model's own names. One that is not downloaded yet is None.
Tensors = Mapping[str, StoredTensor | None]


def has_own_head(shape: ModelShape, tensors: Tensors) -> bool:
    """A head that is not downloaded yet counts as different, so that a plan has room for it."""
    head = module_tensors(tensors, "lm_head")
    embedding = module_tensors(tensors, shape.kind.embedding_module)
    if not embedding or not any(suffix in head for suffix in _MATRIX_SUFFIXES):
        return False
    return not all(are_equal(head.get(suffix), tensor) for suffix, tensor in embedding.items())


def check_one_embedding(tensors: Tensors) -> None:
    """An encoder and a decoder share their embedding, of which older files hold copies."""
    shared = tensors.get("shared.weight")
    for name in ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"):
        copy = tensors.get(name)
        if shared and copy and not are_equal(shared, copy):
            raise ConfigError(f"{name} in {copy.path} differs from shared.weight, which is not supported.")


def module_tensors(tensors: Tensors, module: str) -> Tensors:
    """The tensors of that module, by what follows the module's name."""
    prefix = module + "."
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def are_equal(first: StoredTensor | None, second: StoredTensor | None) -> bool:
    if not first or not second or (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    with first.path.open("rb") as first_file, second.path.open("rb") as second_file:
        first_file.seek(first.start)
        second_file.seek(second.start)
        for done in range(0, first.nbytes, _BYTES_COMPARED_AT_ONCE):
            length = min(_BYTES_COMPARED_AT_ONCE, first.nbytes - done)
            if first_file.read(length) != second_file.read(length):
                return False
    return True
