"""A server's life, from binding its port to its last reply."""

import asyncio
import gc
import logging
import math
import os
import resource
import signal
import socket
import ssl
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType

import psutil
import uvicorn
from starlette.types import ASGIApp

from ferrule.api.async_llm import AsyncLLMEngine
from ferrule.api.engine_args import AsyncEngineArgs
from ferrule.api.logs import show_logs_of

from . import loop
from .activity import log_activity
from .app import make_app, make_middleware
from .args import ServerArgs
from .http.connections import limited_protocol
from .http.listener import bound_socket, is_loopback, url_of
from .http.refusals import AccessLogFilter
from .http.tracing import tracer_for
from .service import Service

logger = logging.getLogger(__name__)

_BACKLOG = 4096
# Longer than clients and load balancers keep a connection idle, so they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75
# For the errors of requests that a shutdown cut off to reach their clients.
_LAST_WORDS_SECONDS = 2
# How long a thread that renders a template may keep the event loop from the GIL.
_SWITCH_SECONDS = 0.001
# Far more objects than a step's updates make, so that they are gone before a collection sees them.
_GC_THRESHOLD = 20_000


def serve(engine_args: AsyncEngineArgs, args: ServerArgs) -> int:
    """The exit status. This takes over the process: its signals, its limits and its GC."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # until it serves
    _allow_many_files()
    show_logs_of("uvicorn")
    logging.getLogger("uvicorn.access").addFilter(AccessLogFilter(args.root_path))
    runs_users_code = engine_args.trust_remote_code or args.middleware
    with bound_socket(args) as listener, tracer_for(args.otlp_traces_endpoint) as tracer:
        middleware = make_middleware(args, is_loopback=is_loopback(listener))
        with nullcontext() if runs_users_code else _without_torch():
            engine = AsyncLLMEngine(engine_args)
        with engine:
            service = Service(engine, args)
            if not service.intake.inputs.pooling:
                _warn_of_the_template(service)
            server = _Server(make_app(service, middleware, tracer), service)
            gc.freeze()
            gc.set_threshold(_GC_THRESHOLD)
            sys.setswitchinterval(_SWITCH_SECONDS)
            loop.run(server.run_on(listener))
            return int(server.lost_engine)


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, service: Service) -> None:
        args = service.args
        config = uvicorn.Config(
            app,
            http=limited_protocol(args),
            lifespan="off",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(args.shutdown_timeout) + _LAST_WORDS_SECONDS,
            log_config=None,
            log_level=args.uvicorn_log_level,
            access_log=not args.disable_uvicorn_access_log,
            ssl_keyfile=args.ssl_keyfile,
            ssl_certfile=args.ssl_certfile,
            ssl_ca_certs=args.ssl_ca_certs,
            ssl_cert_reqs=ssl.VerifyMode(args.ssl_cert_reqs),
        )
        super().__init__(config)
        self._service, self._engine = service, service.engine
        self._ends_at = math.inf
        self.lost_engine = False

    async def run_on(self, listener: socket.socket) -> None:
        self._engine._dispatcher.attach()
        tasks = [asyncio.create_task(self._watch())]
        if not self._engine._args.disable_log_stats:
            tasks.append(asyncio.create_task(log_activity(self._engine)))
        listener.listen(_BACKLOG)
        url = url_of(listener, self._service.args)
        logger.info("Serving %r at %s", self._service.model_names[0], url)
        logger.info("Ready in %.1f s", time.time() - psutil.Process().create_time())
        try:
            await self.serve([listener])
        finally:
            for task in tasks:
                task.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets open requests finish, and a second Ctrl-C does not."""
        is_urgent = self.should_exit and sig == signal.SIGINT
        self._end_within(0 if is_urgent else self._service.args.shutdown_timeout)
        self.should_exit = True

    async def _watch(self) -> None:
        """Without its engine the server answers 503 for a while, then exits to be restarted."""
        while time.monotonic() < self._ends_at:
            if self._engine.errored and not self.lost_engine:
                self.lost_engine = True
                self._end_within(self._service.args.shutdown_timeout)
            await asyncio.sleep(0.1)
        self.should_exit = True
        await asyncio.to_thread(self._engine.shutdown)  # meanwhile, the errors go out

    def _end_within(self, seconds: float) -> None:
        self._ends_at = min(self._ends_at, time.monotonic() + seconds)


def _warn_of_the_template(service: Service) -> None:
    intake = service.intake
    if refusal := intake.chat_refusal:
        logger.warning("Chat requests will be refused: %s", refusal)
    elif intake.tokenizer:
        found = intake.model_format()
        if not found.shows_tools and service.args.tool_call_parser:
            logger.warning(
                "The chat template shows the model no tools; pass a --chat-template that does, or "
                "leave out --tool-call-parser to have a system message describe them"
            )
        elif not found.shows_tools:
            logger.info(
                "The chat template shows no tools, so a system message will describe a request's. "
                "For agents, serve a model that is trained to call them"
            )
        elif not found.has_own_calls:
            logger.warning(
                "The chat template does not show how the model writes a tool call, so only plain "
                "JSON counts as one; if it has a format of its own, pass --tool-call-parser"
            )


@contextmanager
def _without_torch() -> Iterator[None]:
    """transformers imports torch if it can find it, which more than doubles a tokenizer's load."""
    if "torch" in sys.modules:
        yield
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that it has none
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


def _allow_many_files() -> None:
    """Each client takes a descriptor, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
