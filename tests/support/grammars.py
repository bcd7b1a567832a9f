"""Follows a grammar's masks without an engine."""

import numpy as np

from hocket.runtime.frontend.grammar.masks import Grammars, advance_grammars
from hocket.runtime.frontend.text.tokenizer import Tokenizer
from support.checkpoints import EOS, byte_level_tokenizer


class Vocabulary:
    """The tiny tokenizer, with `tags` as further tokens."""

    def __init__(self, folder, tags=(), template=None, with_drafts=False):
        tokenizer = byte_level_tokenizer()
        tokenizer.add_tokens(list(tags))
        tokenizer.chat_template = template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
        self.tokenizer = Tokenizer(folder)
        self.grammars = Grammars(self.tokenizer, len(tokenizer), [EOS], with_drafts=with_drafts)

    def admits(self, grammar, *pieces):
        """Whether the masks let the model write `pieces`, which are tokenized one by one, and end there."""
        grammar = grammar.copy()
        encodings = self.tokenizer.backend.encode_batch(list(pieces), add_special_tokens=False)
        for token in [*(token for encoding in encodings for token in encoding.ids), EOS]:
            if token not in allowed_tokens(grammar):
                return False
            if token != EOS:
                advance(grammar, token)
        return True

    def random_answer(self, grammar, generator, max_tokens):
        """Its text, or None if it did not end."""
        grammar = grammar.copy()
        for _ in range(max_tokens):
            token = int(generator.choice(allowed_tokens(grammar)))
            if token == EOS:
                return self.tokenizer.decode(grammar.tokens)
            advance(grammar, token)
        return None


def allowed_tokens(grammar):
    bits = np.unpackbits(np.frombuffer(grammar.mask, np.uint8), bitorder="little")
    return np.flatnonzero(bits)


def advance(grammar, token):
    advance_grammars([(grammar, token)])
    if grammar.error:
        grammar.recover()
    assert grammar.error is None
