"""What each protocol supplies: a handler for its requests, and a writer for its replies."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from ferrule.api.outputs import CompletionOutput
from ferrule.frontend.assembly import OpenRequest
from ferrule.frontend.events import EventReader, Usage
from ferrule.text.messages import has_images

from .bodies import JsonSize
from .budget import Account
from .errors import ApiError
from .intake import Intake
from .pooling.reply import PoolingReply
from .prepared import PreparedRequest
from .protocol import Body, ChatBody
from .store import ResponseStore

Json = dict[str, Any]
Samples = list[tuple[int, CompletionOutput]]
"""Each with the place of its prompt in the request."""

encode = msgspec.json.Encoder().encode

_Body = TypeVar("_Body", bound=Body)


@dataclass(frozen=True, slots=True)
class Context:
    """What a handler needs beside the body."""

    intake: Intake
    store: ResponseStore
    account: Account
    size: JsonSize
    """Of the body, and of all other JSON that has been parsed for it."""
    model: str
    request_id: str


class Handler(ABC, Generic[_Body]):
    """One request, until the engine has it. Its docstring describes the route at `/docs`."""

    BODY: ClassVar[type[Body]]
    GENERATES: ClassVar[bool] = True
    POOLS: ClassVar[bool] = False
    HOSTED_MODELS: ClassVar[tuple[str, ...]] = ()
    """How the names begin that its clients send unasked, and that no server like this can have."""

    def __init__(self, context: Context, body: _Body) -> None:
        self.context, self.body = context, body
        self.request: Body = body
        """The neutral request, which is charged for and decides which threads prepare it."""

    @property
    def has_images(self) -> bool:
        return isinstance(self.request, ChatBody) and has_images(self.request.messages)

    @abstractmethod
    def prepare(self) -> "Reply | PoolingReply | Json":
        """Check the request and tokenise its prompts, which may take long."""

    def refusal(self, error: ApiError) -> ApiError:
        """Give an error of the neutral request as this protocol reports it."""
        return error


class Reply(ABC):
    """Writes a request's events, as a stream's frames or as one object. It holds no body."""

    def __init__(self, prepared: PreparedRequest, reply_id: str) -> None:
        self.prepared, self.id = prepared, reply_id
        self.requests: list[OpenRequest] = []
        """One for each prompt, once the engine has them."""

    @abstractmethod
    def whole(self, samples: Samples) -> Json: ...

    def opening(self) -> bytes:
        """What a stream begins with, before any token."""
        return b""

    @abstractmethod
    def frames(self, samples: Samples) -> bytes:
        """The hot path: it runs for every streamed token."""

    def keep_alive(self) -> bytes:
        """What a stream says after a silence."""
        return b""

    def ending(self) -> bytes:
        return b""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """What ends a stream that cannot be finished."""

    def _new_reader(self, position: int) -> EventReader:
        """For a sample of that prompt, once it has a token."""
        new_parser = self.prepared.new_parser
        return EventReader(self._prompt_usage(position), new_parser() if new_parser else None)

    def _prompt_usage(self, position: int) -> Usage:
        request = self.requests[position]
        return Usage(len(request.submission.request.prompt_ids), request.num_cached_tokens)


def sample_failure(sample: CompletionOutput) -> ApiError:
    return ApiError(500, f"the reply could not be finished: {sample.error}")
