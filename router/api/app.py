"""The ASGI application: the API's routes, and the static pages beside them."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from warmfleet.router.api import reference, service
from warmfleet.router.api.dialects import anthropic, chat, completions, responses
from warmfleet.router.api.http import Call, Route, openai_error
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.backend import Backend, Refusal
from warmfleet.router.text.model import ServedModel

ROUTES = [*chat.ROUTES, *completions.ROUTES, *responses.ROUTES, *anthropic.ROUTES, *service.ROUTES]
DASHBOARD = Path(__file__).parents[1] / "dashboard"


class App(FastAPI):
    """Finds an API route with one lookup, and leaves only the static pages to FastAPI."""

    def __init__(self, backend: Backend, model: ServedModel, keyring: Keyring) -> None:
        super().__init__(openapi_url=None)
        self._backend = backend
        self._model = model
        self._keyring = keyring
        routes = [*ROUTES, Route("GET", f"/v1/models/{model.name}", service.model_card)]
        self._table = {path: r for r in routes for path in (r.path, r.path.removeprefix("/v1"))}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = None
        if scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
            route = self._table.get(path.rstrip("/"))
        if route is None:
            return await super().__call__(scope, receive, send)
        if scope["method"] not in (route.method, "HEAD" if route.method == "GET" else None):
            route = _wrong_method(route)
        await Call(self._backend, self._model, scope, receive, send).serve(route, self._keyring)


def _wrong_method(route: Route) -> Route:
    async def refuse(call: Call) -> None:
        raise Refusal(405, f"{route.path} takes {route.method}.")

    return replace(route, handler=refuse, body=None)


def build_app(backend: Backend, model: ServedModel, keyring: Keyring) -> FastAPI:
    app = App(backend, model, keyring)
    describe = cache(lambda: reference.describe(ROUTES))
    app.mount("/dashboard", StaticFiles(directory=DASHBOARD, check_dir=False))

    @app.get("/")
    def dashboard() -> Response:
        return FileResponse(DASHBOARD / "index.html")

    @app.get("/openapi.json")
    def openapi() -> Response:
        return JSONResponse(describe())

    @app.get("/docs")
    def docs() -> Response:
        return HTMLResponse(reference.as_page(describe()))

    @app.exception_handler(HTTPException)
    async def word_error(request: Request, error: HTTPException) -> Response:
        refusal = Refusal(error.status_code, f"{error.detail}. /docs lists the routes.")
        return JSONResponse(openai_error(refusal), error.status_code)

    return app
