"""`/v1/messages` and `/v1/messages/count_tokens`."""

from typing import ClassVar

from ..prepared import prepare_chat
from ..protocol import Body, ChatBody
from ..replies import Context, Handler, Json
from .reply import MessageReply
from .request import CountTokensBody, MessagesBody, read_chat


class CountTokens(Handler[CountTokensBody]):
    """Count the tokens of the prompt that `/v1/messages` would make of the same body."""

    BODY: ClassVar[type[Body]] = CountTokensBody
    GENERATES = False
    HOSTED_MODELS = ("claude-",)
    request: ChatBody

    def __init__(self, context: Context, body: CountTokensBody) -> None:
        super().__init__(context, body)
        self.request = read_chat(body, context.intake.args.default_chat_template_kwargs or {})

    def prepare(self) -> "MessageReply | Json":
        token_ids = self.context.intake.tokenize(self.context.account, self.request)
        return {"input_tokens": len(token_ids)}


class Messages(CountTokens):
    """Anthropic's Messages: answer a conversation."""

    BODY, GENERATES = MessagesBody, True

    def prepare(self) -> MessageReply:
        context, reply_id = self.context, f"msg_{self.context.request_id}"
        prepared = prepare_chat(
            context.intake, context.account, reply_id, self.request, reserves_room=False
        )
        is_shown = (self.body.thinking or {}).get("display") != "omitted"
        return MessageReply(
            prepared, reply_id, context.model, context.intake.max_len, shows_thinking=is_shown
        )
