"""The routes and the middleware."""

import inspect
import pkgutil
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from ferrule import __version__
from ferrule.text import checks
from ferrule.text.checks import InputError

from .args import ServerArgs
from .errors import ApiError
from .http.endpoint import Endpoint
from .http.guard import KeyGuard
from .http.origins import OriginGuard
from .http.refusals import PROBES, json_response, refuse, route_path
from .http.tracing import Tracer
from .page import PAGE_PATHS, page_routes
from .prometheus import make_registry
from .responses.handlers import find_response
from .routes import HANDLERS
from .service import Service
from .store import key_of
from .training import ROUTES as TRAINING_ROUTES
from .training import training_routes

_UNSUPPORTED_ROUTES = {
    "compaction by the server": ("/v1/responses/compact",),
    "message batches; see `ferrule run-batch`": ("/v1/messages/batches",),
    "audio": ("/v1/audio/transcriptions", "/v1/audio/translations"),
}


def make_app(
    service: Service, middleware: Sequence[Middleware], tracer: Tracer | None = None
) -> FastAPI:
    app = FastAPI(openapi_url=None, root_path=service.args.root_path, middleware=middleware)
    registry = make_registry(service.engine)
    app.router.routes += [
        Route(path, Endpoint(service, path, tracer), methods=["POST"]) for path in HANDLERS
    ]

    @app.get("/v1/models")
    async def models() -> Response:
        """List the model's names, and then its adapters."""
        return json_response({"object": "list", "data": service.model_cards()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Describe one of them."""
        position = service.model_names.index(service.find_model(name))
        return json_response(service.model_cards()[position])

    @app.get("/v1/responses/{response_id}")
    async def stored_response(response_id: str, request: Request) -> Response:
        """Give a stored response."""
        if request.query_params.get("stream") == "true":  # a client would find no event in it
            raise ApiError.of(checks.unsupported("stream", True, "responses in the background"))
        stored = find_response(service.store, response_id, None)
        return Response(stored.response, 200, {"cache-control": "no-store"}, "application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        """Forget a stored response. Those that went on from it keep their own copy of it."""
        find_response(service.store, response_id, None)
        service.store.pop(key_of(response_id))
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @app.api_route("/health", methods=["GET", "HEAD"])
    @app.api_route("/ping", methods=["GET", "HEAD", "POST"])
    async def health() -> Response:
        """Answer 200, or 503 once the engine is dead. It needs no key."""
        return Response(status_code=503 if service.engine.errored else 200)

    @app.get("/version")
    async def version() -> Response:
        """Give Ferrule's version."""
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        """Give the server's figures, for Prometheus. It needs no key."""
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"content-type": content_type})

    if service.args.enable_training_routes:
        app.router.routes += training_routes(service)
    if not service.args.disable_fastapi_docs:
        app.router.routes += page_routes(app.routes)

    @app.exception_handler(ApiError)
    async def refuse_request(request: Request, error: ApiError) -> Response:
        return refuse(request.scope, error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        path = route_path(request.scope)
        reason = error.detail
        for feature, paths in _UNSUPPORTED_ROUTES.items():
            if path in paths:
                reason = f"Ferrule does not support {feature}"
        if path in TRAINING_ROUTES and not service.args.enable_training_routes:
            reason = "this route needs a server with --enable-training-routes"
        message = f"{request.method} {checks.show(path)}: {reason}"
        return refuse(request.scope, ApiError(error.status_code, message), error.headers)

    return app


def make_middleware(args: ServerArgs, *, is_loopback: bool) -> list[Middleware]:
    """Outermost first. A browser's preflight has no key, so CORS comes before the key's guard."""
    origins = Middleware(OriginGuard, args, is_loopback=is_loopback)
    cors = Middleware(
        CORSMiddleware,
        allow_origins=["*"],  # all that the guard lets through
        allow_methods=["*"] if args.allowed_methods is None else args.allowed_methods,
        allow_headers=["*"] if args.allowed_headers is None else args.allowed_headers,
        allow_credentials=args.allow_credentials,
    )
    keyless = PROBES if args.disable_fastapi_docs else (*PROBES, *PAGE_PATHS, "")
    open_paths = {prefix + path for path in keyless for prefix in ("", args.root_path)}
    guard = [Middleware(KeyGuard, args.api_key, open_paths)] if args.api_key else []
    return [origins, cors, *guard, *map(_import_middleware, args.middleware or ())]


def _import_middleware(name: str) -> Middleware:
    try:
        found: Any = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"middleware {name!r} cannot be imported: {error}") from error
    if inspect.iscoroutinefunction(found):
        return Middleware(BaseHTTPMiddleware, dispatch=found)
    if not callable(found):
        raise checks.invalid("middleware", name, "an ASGI class or an async function")
    return Middleware(found)
