"""The methods of drafting: each one's spec, and the class that runs it."""

from hocket.runtime.model.drafters.draft_model import DraftModelSpec
from hocket.runtime.model.drafters.ngram import NgramSpec

# msgspec needs this union to decode a drafter in another process.
AnyDrafter = NgramSpec | DraftModelSpec

# The classes are named and not imported, because they need torch.
DRAFTER_CLASSES: dict[type[AnyDrafter], str] = {
    NgramSpec: "hocket.workers.drafters.ngram:NgramDrafter",
    DraftModelSpec: "hocket.workers.drafters.draft_model:ModelDrafter",
}
