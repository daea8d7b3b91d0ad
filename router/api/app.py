"""The ASGI application: the API's routes, and the static pages beside them."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from warmfleet.router.api import reference, service, usage
from warmfleet.router.api.commons import Commons
from warmfleet.router.api.dialects import anthropic, chat, completions, responses_routes
from warmfleet.router.api.http import Call, Route, openai_error
from warmfleet.router.api.tenants import Keyring
from warmfleet.router.api.wire import HttpWire
from warmfleet.router.backend import Accounts, Backend, Refusal, Vault
from warmfleet.router.text.model import ServedModel

ROUTES = [
    *chat.ROUTES,
    *completions.ROUTES,
    *responses_routes.ROUTES,
    *anthropic.ROUTES,
    *service.ROUTES,
    *usage.ROUTES,
]
DASHBOARD = Path(__file__).parents[1] / "dashboard"
PAGES = ("/", "/docs", "/openapi.json")


class App(FastAPI):
    """Finds an API route with one lookup, and leaves only the static pages to FastAPI."""

    def __init__(
        self,
        backend: Backend,
        model: ServedModel,
        keyring: Keyring,
        vault: Vault | None = None,
        accounts: Accounts | None = None,
        commons: Commons | None = None,
    ) -> None:
        super().__init__(openapi_url=None)
        self._backend = backend
        self._model = model
        self._keyring = keyring
        self._vault = vault
        self._accounts = accounts
        self.commons = commons or Commons()
        cards = [
            Route("GET", f"/v1/models/{name}", partial(service.model_card, name=name))
            for name in model.names
        ]
        self._table: dict[str, dict[str, Route]] = {}  # By path, and then by method.
        for route in (*ROUTES, *cards):
            for path in (route.path, route.path.removeprefix("/v1")):
                self._table.setdefault(path, {})[route.method] = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")).rstrip("/")
        routes = self._table.get(path) or self._table.get(path.rpartition("/")[0] + "/{id}")
        if routes is None:
            return await self._serve_page(path or "/", scope, receive, send)
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        services = (self._vault, self._accounts, self.commons)
        call = Call(self._backend, self._model, scope, receive, send, *services)
        await call.serve(routes.get(method) or _wrong_method(routes), self._keyring)

    async def _serve_page(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        wire = HttpWire(scope, receive, send)
        wire.identify(self._keyring)
        entry = wire.entry
        if path in PAGES:
            entry.route = path
        elif path.startswith("/dashboard/"):
            entry.route = "/dashboard/{file}"

        async def note_status(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            await send(message)

        try:
            await super().__call__(scope, receive, note_status)
        finally:
            entry.end(self._accounts)


def _wrong_method(routes: dict[str, Route]) -> Route:
    route = next(iter(routes.values()))

    async def refuse(call: Call) -> None:
        raise Refusal(405, f"{route.path} takes {' or '.join(routes)}.")

    return replace(route, handler=refuse, body=None)


def build_app(
    backend: Backend,
    model: ServedModel,
    keyring: Keyring,
    vault: Vault | None = None,
    accounts: Accounts | None = None,
    fairness: bool = True,
    secret: bytes | None = None,
) -> FastAPI:
    """With no `vault`, no response is stored. Routers with one `secret` read each other's ids."""
    app = App(backend, model, keyring, vault, accounts, Commons(fairness, secret))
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
