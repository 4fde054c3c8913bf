"""`/tokenize` and `/detokenize`."""

from ferrule.text.prompts import PromptType, check_token_ids, require

from . import costs
from .budget import Account
from .errors import ApiError
from .intake import Intake
from .protocol import DetokenizeBody, TokenizeBody
from .replies import Json
from .tools import with_allowed_tools


def tokenize(intake: Intake, account: Account, body: TokenizeBody) -> Json:
    """A prompt may be longer than the context: clients ask in order to find that out."""
    tokenizer = require(intake.tokenizer, "/tokenize")
    if (body.prompt is None) == (body.messages is None):
        raise ApiError.malformed("the request needs either prompt or messages", "prompt")
    max_len = intake.inputs.max_tokenized_len
    prompt: PromptType | None = body.prompt
    if prompt is None:
        with intake.turn(account):
            prompt = intake.render(with_allowed_tools(body), max_len)
    token_ids = intake.inputs.encode(
        prompt, add_special_tokens=body.add_special_tokens is not False, max_len=max_len
    ).token_ids.tolist()
    costs.charge_tokens(account, len(token_ids) * (3 if body.return_token_strs else 1))
    names = tokenizer.wrapped.convert_ids_to_tokens(token_ids) if body.return_token_strs else None
    return {
        "count": len(token_ids),
        "max_model_len": intake.max_model_len,
        "tokens": token_ids,
        "token_strs": names,
    }


def detokenize(intake: Intake, account: Account, body: DetokenizeBody) -> Json:
    tokenizer = require(intake.tokenizer, "/detokenize")
    token_ids = check_token_ids("tokens", body.tokens, intake.vocab_size)
    costs.charge_tokens(account, len(token_ids))
    costs.charge_text(account, "tokens", costs.count_chars(token_ids, tokenizer))
    return {"prompt": tokenizer.decode(token_ids.tolist())}
