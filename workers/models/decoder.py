"""The decoder that all families share. Each layer has attention (GQA, MLA or a gated delta net), then an MLP or MoE."""

from torch import Tensor

from hocket.comm.process_group import Group
from hocket.kernels.gated_delta.forward import State
from hocket.kernels.gemm.linear import Linear
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.norm import Norm
from hocket.runtime.model.drafters.spec import AFTER_FINAL_NORM
from hocket.runtime.model.quantization.layer_schemes import model_schemes
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import LayerSpec
from hocket.workers.kernel_table import Kernels
from hocket.workers.layers.lookup import attention_class, feed_forward_class
from hocket.workers.layers.parameters import ParameterLoader, rope_angles
from hocket.workers.layers.protocols import RopeTables
from hocket.workers.layers.residual import Residual
from hocket.workers.layers.vocabulary import Embedding, gathered_logits
from hocket.workers.loading.weights import Weights
from hocket.workers.models.protocol import GenerativeModel
from hocket.workers.step import ForwardContext

_EMBEDDING = "model.embed_tokens"


class DecoderLayer:
    def __init__(self, spec: LayerSpec, load: ParameterLoader, shard: Shard, ropes: RopeTables) -> None:
        norms = [load.hidden_norm(name) for name in load.shape.layer_norms]
        self.attention_output_norm: Norm | None = None
        self.mlp_output_norm: Norm | None = None
        if load.shape.norms_after:
            self.attention_norm, self.attention_output_norm, self.mlp_norm, self.mlp_output_norm = norms
        else:
            self.attention_norm, self.mlp_norm = norms
        self.attention = attention_class(spec.attention)(spec.attention, load, shard, ropes)
        self.mlp = feed_forward_class(spec.feed_forward)(spec.feed_forward, load, shard)

    def __call__(self, residual: Residual, step: ForwardContext, cache: Cache | State, tokens: Tokens) -> None:
        hidden = residual.normed_by(self.attention_norm)
        attended = self.attention(hidden, step, cache, tokens)
        residual.add_projected(attended, self.attention.out_proj, self.attention_output_norm)

        hidden = residual.normed_by(self.mlp_norm)
        self.mlp(hidden, self.mlp_output_norm)  # This adds its result to the residual stream.


class Decoder(GenerativeModel):
    """The layers of one pipeline stage. The first stage has the embedding, and the last the final norm and the head."""

    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, positions: int) -> None:
        self.shape = shape
        self.shard = shard
        self.device = weights.device
        self.dtype = weights.dtype
        self.angles = {rope: rope_angles(rope, positions, self.device) for rope in shape.ropes(shard.layers)}

        load = ParameterLoader(weights, shape)
        head_is_embedding = model_schemes(shape).head_is_embedding
        if shard.first or (shard.last and head_is_embedding):
            table = load.vocab_table(shard, _EMBEDDING)
            self.embedding = Embedding(table, first_id=shard.vocabulary.start, scale=shape.embedding_scale)
        self.layers = [
            DecoderLayer(shape.layer_specs[layer], load.within(f"model.layers.{layer}."), shard, self.angles)
            for layer in shard.layers
        ]
        if shard.last:
            self.norm = load.hidden_norm("model.norm")
            if head_is_embedding:
                head = self.embedding.weight
            else:
                head = load.vocab_table(shard, "lm_head", stored_as=_EMBEDDING if shape.tied_head else None)
            self.head = Linear(head, scale=shape.logit_scale, float32=True)

    def forward(self, step: ForwardContext, incoming: Tensor) -> Tensor:
        residual = self.embedding(step) if self.shard.first else Residual(incoming.clone(), step)
        any_norm = self.layers[-1].attention_norm  # Pending all-reduces are finished by a norm's kernel.
        for number, layer, (cache, tokens) in zip(self.shard.layers, self.layers, step.caches, strict=True):
            if number in step.features:
                step.features[number].copy_(residual.settled(any_norm))
            layer(residual, step, cache, tokens)
        if not self.shard.last:
            return residual.settled(any_norm)
        if self.shape.layers in step.features:
            step.features[self.shape.layers].copy_(residual.settled(any_norm))
        hidden = residual.normalized(self.norm)
        if AFTER_FINAL_NORM in step.features:
            step.features[AFTER_FINAL_NORM].copy_(hidden)
        return hidden

    def logits(self, hidden: Tensor, kernels: Kernels, tp_group: Group) -> Tensor:
        return gathered_logits(hidden, self.head, self.shape.vocab_size, kernels, tp_group)

    def expert_loads(self) -> dict[int, Tensor]:
        loads = zip(self.shard.layers, (layer.mlp.expert_load for layer in self.layers), strict=True)
        return {number: load for number, load in loads if load is not None}
