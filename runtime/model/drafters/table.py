"""The methods of drafting: each one's spec, and the class that runs it."""

from collections.abc import Callable, Collection

from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.drafters.dflash import DFlashSpec, DSparkSpec, read_dflash
from hocket.runtime.model.drafters.draft_model import DraftModelSpec, read_draft_model
from hocket.runtime.model.drafters.eagle3 import DeepEagle3Spec, Eagle3Spec, read_eagle3
from hocket.runtime.model.drafters.mtp import MTPSpec, read_mtp
from hocket.runtime.model.drafters.ngram import NgramSpec
from hocket.runtime.model.shape import ModelShape

# msgspec needs this union to decode a drafter in another process.
AnyDrafter = NgramSpec | DraftModelSpec | MTPSpec | Eagle3Spec | DeepEagle3Spec | DFlashSpec | DSparkSpec

# The classes are named and not imported, because they need torch.
DRAFTER_CLASSES: dict[type[AnyDrafter], str] = {
    NgramSpec: "hocket.workers.drafters.ngram:NgramDrafter",
    DraftModelSpec: "hocket.workers.drafters.draft_model:ModelDrafter",
    MTPSpec: "hocket.workers.drafters.mtp:MTPDrafter",
    Eagle3Spec: "hocket.workers.drafters.eagle3:Eagle3Drafter",
    DeepEagle3Spec: "hocket.workers.drafters.eagle3:Eagle3Drafter",
    DFlashSpec: "hocket.workers.drafters.dflash:DFlashDrafter",
    DSparkSpec: "hocket.workers.drafters.dspark:DSparkDrafter",
}

# For each method that has weights of its own, what reads its config. The last argument has the names of the drafter's
# tensors, or None if those are not known. A reader raises if the drafter does not fit, and that of MTP returns None for
# a checkpoint without such layers.
READERS: dict[str, Callable[[ModelShape, ConfigFile, Collection[str] | None], AnyDrafter | None]] = {
    "draft_model": read_draft_model,
    "mtp": read_mtp,
    "eagle3": read_eagle3,
    "dflash": read_dflash,
    "dspark": read_dflash,
}
