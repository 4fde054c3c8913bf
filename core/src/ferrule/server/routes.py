"""The routes that take a body, and the form in which each protocol reports an error."""

from typing import Any

from .completions.chat import ChatCompletions
from .completions.text import Completions
from .completions.token_ids import Generate, Render
from .completions.tokens import Detokenize, Tokenize
from .errors import ApiError
from .messages import reply as messages
from .messages.handlers import CountTokens, Messages
from .pooling.handlers import Classify, Embeddings, Encode, Rerank, Score
from .replies import Handler, Json
from .responses import reply as responses
from .responses.handlers import InputTokens, Responses

HANDLERS: dict[str, type[Handler[Any]]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/chat/completions/render": Render,
    "/inference/v1/generate": Generate,
    "/v1/responses": Responses,
    "/v1/responses/input_tokens": InputTokens,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/v1/embeddings": Embeddings,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), Rerank),
    **dict.fromkeys(("/score", "/v1/score"), Score),
    "/classify": Classify,
    "/pooling": Encode,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}


def error_body(path: str, error: ApiError) -> Json:
    if path.startswith("/v1/responses"):
        return responses.error_body(error)
    return messages.error_body(error) if path.startswith("/v1/messages") else error.body()
