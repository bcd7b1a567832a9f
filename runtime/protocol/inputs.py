"""What a request gives the model to read, whichever task it has."""

from msgspec import Struct


class ExtraKey(Struct, array_like=True, frozen=True, gc=False):
    """Something besides the token ids that decides whether two requests may share pages, such as a caller's salt.

    It enters the hash of the page that holds `first_token`, and through that hash all later ones. Earlier pages are
    shared as if the key did not exist.
    """

    first_token: int
    digest: bytes


class Inputs(Struct, array_like=True, gc=False):
    token_ids: list[int]  # The prompt, followed by any answer from before the request was paused or lost its replica.
    num_encoder_tokens: int = 0  # In an encoder-decoder model, the encoder reads this many of the first tokens.
    # A bundle to pool holds several texts end to end. Each has its length, and how many of its tokens are of type 0.
    texts: list[tuple[int, int]] = []
    extra_keys: tuple[ExtraKey, ...] = ()
