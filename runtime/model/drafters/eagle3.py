"""EAGLE-3 and 3.1. They run in workers/drafters/eagle3.py.

`fc` mixes the hidden states of several of the target's layers into one state. The first layer's attention reads that
state beside the embedding of the next token, and so has inputs of twice the usual width.
"""

from collections.abc import Collection, Iterator
from typing import Any, ClassVar

from msgspec import Struct

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, choice, require
from hocket.runtime.model.drafters.layers import checked_feature_layers, read_layers, speculators_method
from hocket.runtime.model.drafters.next_token import next_token_kernels
from hocket.runtime.model.drafters.vocabulary import DraftVocabulary, read_vocabulary
from hocket.runtime.model.families.reading import with_gqa_settings, with_overrides
from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoices
from hocket.runtime.model.specs.tensors import Matrix, SmallTensor, norm_gains, replicated

# The type of layer that each architecture has. The first drafters that were published call themselves plain Llamas.
_LAYER_TYPES = {
    "LlamaForCausalLMEagle3": "llama",
    "Eagle3LlamaForCausalLM": "llama",
    "Eagle3Qwen3ForCausalLM": "qwen3",
    "LlamaForCausalLM": "llama",
}


class Eagle3Spec(Struct, frozen=True, tag="eagle3"):
    shape: ModelShape
    vocabulary: DraftVocabulary
    feature_layers: tuple[int, ...]
    feature_size: int  # The target's hidden size.
    norm_before_fc: bool = False  # Whether one norm is applied to all features together.
    fc_norm: bool = False  # Whether each of the target's layers has a norm for its features.
    norm_before_residual: bool = False  # Whether the residual stream starts from the normalized state.
    norm_output: bool = False  # Whether the next draft reads the state after the final norm, as in EAGLE-3.1.

    method: ClassVar[str] = "eagle3"
    reads_next_token: ClassVar[bool] = True
    runs_whole_steps: ClassVar[bool] = False
    block_size: ClassVar[None] = None

    @property
    def fc(self) -> Matrix:
        """It is held in the model's dtype, however it is stored."""
        return replicated("fc", self.shape.hidden_size, len(self.feature_layers) * self.feature_size)

    @property
    def hidden_norm(self) -> SmallTensor:
        return norm_gains("model.layers.0.hidden_norm", self.shape.hidden_size)

    @property
    def feature_norms(self) -> list[SmallTensor]:
        """The norms before `fc`. There is one for all features, one for each of the target's layers, or none."""
        if self.norm_before_fc:
            return [norm_gains("input_norm", self.fc.inputs)]
        if self.fc_norm:
            return [norm_gains(f"fc_norm.{index}", self.feature_size) for index in range(len(self.feature_layers))]
        return []

    def held_weights(self, target: ModelShape, target_shard: Shard, shard: Shard) -> Iterator[HeldWeight]:
        yield from self.vocabulary.held_weights(self.shape, target, target_shard, shard)
        yield HeldWeight("dense", None, outputs=self.fc.outputs, inputs=self.fc.inputs)
        for norm in (self.hidden_norm, *self.feature_norms):
            yield HeldWeight("plain", None, outputs=1, inputs=norm.numel)

    def kernels(self, all_to_all: bool) -> KernelChoices:
        return self.shape.kind.kernels(self.shape, all_to_all) | next_token_kernels() | self.vocabulary.kernels()


class DeepEagle3Spec(Eagle3Spec, frozen=True, tag="deep_eagle3"):
    """One with several layers. The keys and values of a later layer need the results of those before it."""

    runs_whole_steps: ClassVar[bool] = True


def is_eagle3(config: ConfigFile) -> bool:
    if method := speculators_method(config):
        return method == "eagle3"
    architectures = config.get("architectures", list[str], [])
    is_plain_llama = architectures == ["LlamaForCausalLM"]
    return any("Eagle3" in name for name in architectures) or (is_plain_llama and "draft_vocab_size" in config.values)


def read_eagle3(target: ModelShape, config: ConfigFile, tensor_names: Collection[str] | None) -> Eagle3Spec:
    """`tensor_names` are the drafter's, or None for random weights."""
    if not is_eagle3(config):
        raise ConfigError(f"{config.name} does not describe an EAGLE-3 drafter. Name another method, or another model.")
    config = with_overrides(config, **config.get("eagle_config", dict[str, Any], {}))
    if not speculators_method(config):
        named = with_overrides(config, architecture=config.get("architectures", list[str])[0])
        config = with_overrides(config, model_type=_LAYER_TYPES[choice(named, "architecture", tuple(_LAYER_TYPES))])
    require(
        config,
        use_aux_hidden_state=True,
        use_input_layernorm_in_first_layer=True,
        use_last_layernorm=True,
        use_mtp_layernorm=False,
        parallel_draft_step=1,
    )
    shape = read_layers(target, config)
    shape = with_gqa_settings(shape, layers=[0], input_size=2 * shape.hidden_size)

    usual_layers = [2, target.layers // 2, target.layers - 3]
    listed_layers = config.get("eagle_aux_hidden_state_layer_ids", list[int], None) or usual_layers
    # Drafters are trained on features in the order in which the target computes them.
    feature_layers = checked_feature_layers(target, config, sorted(listed_layers))
    require(config, num_aux_hidden_states=len(feature_layers))

    spec_class = Eagle3Spec if shape.layers == 1 else DeepEagle3Spec
    spec = spec_class(
        shape=shape,
        vocabulary=read_vocabulary(target, shape, tensor_names),
        feature_layers=feature_layers,
        feature_size=target.hidden_size,
        norm_before_fc=config.get("norm_before_fc", bool, False),
        fc_norm=config.get("fc_norm", bool, False),
        norm_before_residual=config.get("norm_before_residual", bool, False),
        norm_output=config.get("norm_output", bool, False),
    )
    if spec.norm_before_fc and spec.fc_norm:
        raise ConfigError(f"{config.name} sets both norm_before_fc and fc_norm, and a drafter has only one of them.")
    return spec
