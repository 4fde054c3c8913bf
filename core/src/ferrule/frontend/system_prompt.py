"""Where a prompt's first message ends. A model with recurrent layers keeps its state there."""

from collections.abc import Collection

import numpy as np

from ferrule.backend.layout import Ints

_OPENING_TOKENS = 8  # the special tokens among these open the first message


def count_system_tokens(
    token_ids: Ints, eos_ids: Collection[int], special_ids: Collection[int]
) -> int:
    """The tokens of the system prompt and tools, or 0. A wrong guess only misses the cache.

    Most templates end each message with the token that ends a reply, and others with some special
    token. Going by tokens also serves clients that apply the template themselves.
    """
    for ends in (eos_ids, special_ids):
        if len(found := np.flatnonzero(np.isin(token_ids[_OPENING_TOKENS:], list(ends)))):
            return _OPENING_TOKENS + int(found[0])
    return 0
