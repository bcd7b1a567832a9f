"""Which model class and which runner each kind of model has."""

from hocket.comm.groups import Groups
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.planner import EnginePlan
from hocket.workers.models.decoder import Decoder
from hocket.workers.models.encoder import Encoder
from hocket.workers.models.encoder_decoder import EncoderDecoder
from hocket.workers.runners.decoder import AwaitMasks, DecoderRunner
from hocket.workers.runners.encoder_decoder import EncoderDecoderRunner
from hocket.workers.runners.pooling import PoolingRunner
from hocket.workers.runners.runner import Runner

AnyModel = Decoder | EncoderDecoder | Encoder


def model_class_for(shape: ModelShape) -> type[AnyModel]:
    if shape.pooler:
        return Encoder
    return EncoderDecoder if shape.encoder else Decoder


def runner_for(
    model: AnyModel, plan: EnginePlan, options: EngineOptions, groups: Groups, await_masks: AwaitMasks | None = None
) -> Runner:
    match model:
        case Encoder():
            return PoolingRunner(model, plan, options, groups)
        case EncoderDecoder():
            return EncoderDecoderRunner(model, plan, options, groups, await_masks)
        case Decoder():
            return DecoderRunner(model, plan, options, groups, await_masks)
