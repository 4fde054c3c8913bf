"""`/tokenize` and `/detokenize`."""

from ferrule.text.prompts import check_token_ids, require

from .. import costs
from ..errors import ApiError
from ..protocol import DetokenizeBody, TokenizeBody
from ..replies import Handler, Json


class Tokenize(Handler[TokenizeBody]):
    """Give the token ids of a `prompt` or of `messages`, even if they outgrow the context."""

    BODY, GENERATES = TokenizeBody, False

    def prepare(self) -> Json:
        body, intake, account = self.body, self.context.intake, self.context.account
        tokenizer = require(intake.tokenizer, "/tokenize")
        if (body.prompt is None) == (body.messages is None):
            raise ApiError.malformed("the request needs either prompt or messages", "prompt")
        token_ids = intake.tokenize(account, body).tolist()
        with_names = body.return_token_strs
        costs.charge_tokens(account, len(token_ids) * (3 if with_names else 1))
        names = tokenizer.wrapped.convert_ids_to_tokens(token_ids) if with_names else None
        return {
            "count": len(token_ids),
            "max_model_len": intake.max_model_len,
            "tokens": token_ids,
            "token_strs": names,
        }


class Detokenize(Handler[DetokenizeBody]):
    """Give the text of some token ids."""

    BODY, GENERATES = DetokenizeBody, False

    def prepare(self) -> Json:
        intake, account = self.context.intake, self.context.account
        tokenizer = require(intake.tokenizer, "/detokenize")
        token_ids = check_token_ids("tokens", self.body.tokens, intake.vocab_size)
        costs.charge_tokens(account, len(token_ids))
        costs.charge_text(account, "tokens", costs.count_chars(token_ids, tokenizer))
        return {"prompt": tokenizer.decode(token_ids.tolist())}
