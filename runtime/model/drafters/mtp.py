"""A checkpoint's own layer for multi-token prediction (MTP), as a drafter. It runs in workers/drafters/mtp.py.

The layer is one of the target's kind. Before it, `eh_proj` mixes the target's last hidden state with the embedding of
the next token. It shares the target's embedding and head, of which some checkpoints store copies beside it. Where a
checkpoint has several such layers, the first makes every draft.
"""

import re
from collections.abc import Collection, Iterator
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, absent, choice
from hocket.runtime.model.drafters.layers import check_fits, layer_config, speculators_method
from hocket.runtime.model.drafters.next_token import next_token_kernels
from hocket.runtime.model.drafters.spec import AFTER_FINAL_NORM
from hocket.runtime.model.drafters.vocabulary import DraftVocabulary
from hocket.runtime.model.families.table import MTP_LAYER_TYPES, text_config
from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.quantization.methods import read_rules
from hocket.runtime.model.quantization.rules import PROJECTIONS, Rules, resolve
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoices, LayerSpec
from hocket.runtime.model.specs.tensors import Matrix, SmallTensor, norm_gains, replicated

Prefixes = tuple[tuple[str, str | None], ...]

# Checkpoints store the layer in one of three ways. Each is a value for `ModelShape.stored_prefixes`.
_IN_ITS_OWN_MODULE: Prefixes = (
    ("mtp.pre_fc_norm_embedding.", "enorm."),
    ("mtp.pre_fc_norm_hidden.", "hnorm."),
    ("mtp.fc.", "eh_proj."),
    ("mtp.norm.", "model.norm."),
    ("mtp.layers.0.", "model.layers.0."),
)
_BY_SPECULATORS: Prefixes = (
    ("mtp_layers.0.token_layernorm.", "enorm."),
    ("mtp_layers.0.hidden_layernorm.", "hnorm."),
    ("mtp_layers.0.input_proj.", "eh_proj."),
    ("mtp_layers.0.final_layernorm.", "model.norm."),
    ("mtp_layers.0.", "model.layers.0."),
)


def _after_the_last_layer(target: ModelShape) -> Prefixes:
    layer = f"model.layers.{target.layers}."
    return (
        (f"{layer}enorm.", "enorm."),
        (f"{layer}hnorm.", "hnorm."),
        (f"{layer}eh_proj.", "eh_proj."),
        (f"{layer}shared_head.norm.", "model.norm."),
        (f"{layer}shared_head.head.", None),
        (f"{layer}embed_tokens.", None),
        (layer, "model.layers.0."),
    )


# Every quantized format stores a tensor whose name has one of these.
_SIGN_OF_QUANTIZATION = re.compile(r"scale|qweight|absmax|SCB")


class MTPSpec(Struct, frozen=True, tag="mtp"):
    shape: ModelShape

    method: ClassVar[str] = "mtp"
    reads_next_token: ClassVar[bool] = True
    runs_whole_steps: ClassVar[bool] = False
    feature_layers: ClassVar[tuple[int, ...]] = (AFTER_FINAL_NORM,)
    block_size: ClassVar[None] = None
    vocabulary: ClassVar[DraftVocabulary] = DraftVocabulary()

    @property
    def input_norms(self) -> tuple[SmallTensor, SmallTensor]:
        """The norm of the embedding, and that of the hidden state."""
        return norm_gains("enorm", self.shape.hidden_size), norm_gains("hnorm", self.shape.hidden_size)

    @property
    def eh_proj(self) -> Matrix:
        """It is held in the model's dtype, as most quantized checkpoints store it."""
        return replicated("eh_proj", self.shape.hidden_size, 2 * self.shape.hidden_size)

    def held_weights(self, target: ModelShape, target_shard: Shard, shard: Shard) -> Iterator[HeldWeight]:
        yield from self.vocabulary.held_weights(self.shape, target, target_shard, shard)
        yield HeldWeight("dense", None, outputs=self.eh_proj.outputs, inputs=self.eh_proj.inputs)
        for norm in self.input_norms:
            yield HeldWeight("plain", None, outputs=1, inputs=norm.numel, float32=self.shape.in_float32(norm))

    def kernels(self, all_to_all: bool) -> KernelChoices:
        return self.shape.kind.kernels(self.shape, all_to_all) | next_token_kernels()


def read_mtp(target: ModelShape, config: ConfigFile, tensor_names: Collection[str] | None) -> MTPSpec | None:
    """Reads the target's own checkpoint, or one that `speculators` made of its MTP layer.

    It returns None if the files hold no such layer. Without `tensor_names`, it believes the config.
    """
    if speculators_method(config):
        choice(config, "speculators_model_type", ("mtp",))
        model = _model_of_speculators(target, config)
        prefixes = _BY_SPECULATORS
    else:
        config = text_config(config)
        model = target
        prefixes = _after_the_last_layer(target) if target.draft_layers else _IN_ITS_OWN_MODULE
        usual_count = 1 if target.recurrent_layers else 0  # Some hybrids have the layer, and no key for it.
        announced = target.draft_layers or config.get("mtp_num_hidden_layers", int, usual_count)
        if tensor_names is None and not announced:
            return None

    may_be_quantized = True
    if tensor_names is not None:
        own_names = _stored_layer(tensor_names, prefixes)
        if not own_names:
            return None
        # Some tools leave the layer unquantized, and do not say so in the config.
        may_be_quantized = any(_SIGN_OF_QUANTIZATION.search(name) for name in own_names)
    absent(layer_config(config), "mtp_use_dedicated_embeddings", "mtp_hidden_states_first", "mtp_per_layer_config")

    shape = replace(
        model,
        layer_specs=(_mtp_layer(model),),
        tied_head=False,
        draft_layers=0,
        quantization=None,
        stored_prefixes=prefixes,
    )
    rules = (read_rules(config) if may_be_quantized else None) or _rules_at_load(target)
    if rules:
        shape = replace(shape, quantization=resolve(rules, shape, outside_layers=["eh_proj"]))
    return MTPSpec(shape)


def _stored_layer(tensor_names: Collection[str], prefixes: Prefixes) -> list[str]:
    """The names of the layer's tensors. Raises if the files hold only some of its modules."""
    needed = tuple(stored for stored, wanted in prefixes if wanted)
    own_names = [name for name in tensor_names if name.startswith(needed)]
    missing = [prefix for prefix in needed if not any(name.startswith(prefix) for name in own_names)]
    if own_names and missing:
        raise ConfigError(f"The checkpoint's MTP layer lacks {missing[0].removesuffix('.')}.")
    return own_names


def _mtp_layer(model: ModelShape) -> LayerSpec:
    """It has full attention even in a hybrid model, and experts if any layer has."""
    last_paged = model.layer_specs[max(model.paged_layers())]
    return LayerSpec(attention=last_paged.attention, feed_forward=model.experts or last_paged.feed_forward)


def _model_of_speculators(target: ModelShape, config: ConfigFile) -> ModelShape:
    """The model that the layer was taken from, whose whole config `speculators` keeps."""
    layers = layer_config(config)
    read_family = MTP_LAYER_TYPES[choice(layers, "model_type", tuple(MTP_LAYER_TYPES))]
    model = read_family(layers)
    check_fits(target, config, model.vocab_size, model.hidden_size)
    return model


def _rules_at_load(target: ModelShape) -> Rules | None:
    """--quantization applies to the layer too."""
    schemes = target.quantization.schemes if target.quantization else []
    if not schemes or schemes[0].reader:
        return None
    return Rules("Quantized at load", [(PROJECTIONS, schemes[0])])
