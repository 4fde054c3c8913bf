"""`logit_bias`, `allowed_token_ids`, `bad_words` and `min_tokens`, as one bias on the logits."""

import math

from ferrule.worker.protocol import Bias

from .sequences import NEVER, Rows


def review_bias(rows: Rows, row: int) -> Bias | None:
    """The bias for the row's next draw, if it differs from the last one's."""
    sequence = rows.sequences[row]
    request, prompt_len = sequence.job.request, sequence.job.prompt_len
    output_ids = rows.tokens(row)[prompt_len:]
    is_too_short = len(output_ids) + rows.num_pending[row] < request.min_tokens

    bad_words = sequence.job.bad_words
    banned = frozenset(bad_words.completing(output_ids))
    if is_too_short:
        banned |= request.stop_token_ids
    if not bad_words.earlier:  # otherwise each new token can complete a word's lead
        rows.review_at[row] = min(prompt_len + request.min_tokens, NEVER) if is_too_short else NEVER
    if banned == sequence.banned:
        return None
    sequence.banned = banned

    if request.allowed_token_ids is None:
        values, others = dict(request.logit_bias), 0.0
    else:
        values = {token: request.logit_bias.get(token, 0.0) for token in request.allowed_token_ids}
        others = -math.inf
    return Bias(row, values | dict.fromkeys(banned | bad_words.endings, -math.inf), others)
