"""Which model class and which runner each kind of model has."""

from hocket.comm.groups import Groups
from hocket.runtime.model.drafters.speculation import Speculation
from hocket.runtime.model.kinds.decoder import DecoderKind
from hocket.runtime.model.kinds.encoder_decoder import EncoderDecoderKind
from hocket.runtime.model.kinds.pooling import PoolingKind
from hocket.runtime.model.shape import ModelKind, ModelShape
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.planner import EnginePlan
from hocket.workers.drafters.protocol import Drafter
from hocket.workers.models.decoder import Decoder
from hocket.workers.models.encoder import Encoder
from hocket.workers.models.encoder_decoder import EncoderDecoder
from hocket.workers.runners.decoder import AwaitMasks, DecoderRunner
from hocket.workers.runners.encoder_decoder import EncoderDecoderRunner
from hocket.workers.runners.pooling import PoolingRunner
from hocket.workers.runners.runner import Runner
from hocket.workers.runners.speculative import SpeculativeRunner

AnyModel = Decoder | EncoderDecoder | Encoder

_MODEL_CLASSES: dict[type[ModelKind], type[AnyModel]] = {
    DecoderKind: Decoder,
    EncoderDecoderKind: EncoderDecoder,
    PoolingKind: Encoder,
}


def model_class_for(shape: ModelShape) -> type[AnyModel]:
    return _MODEL_CLASSES[type(shape.kind)]


def runner_for(
    model: AnyModel,
    plan: EnginePlan,
    options: EngineOptions,
    groups: Groups,
    await_masks: AwaitMasks | None = None,
    speculation: Speculation | None = None,
    drafter: Drafter | None = None,
) -> Runner:
    match model:
        case Encoder():
            return PoolingRunner(model, plan, options, groups)
        case EncoderDecoder():
            return EncoderDecoderRunner(model, plan, options, groups, await_masks)
        case Decoder() if speculation and plan.drafter:
            return SpeculativeRunner(model, plan, options, groups, await_masks, speculation, drafter)
        case Decoder():
            return DecoderRunner(model, plan, options, groups, await_masks)
