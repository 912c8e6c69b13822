"""The server of `trainer watch`, which serves the page on loopback to whoever has the token."""

import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from trainer.core.errors import TrainerError, UsageError
from trainer.web.api import Api
from trainer.web.folders import Folders
from trainer.web.jobs import Jobs
from trainer.web.page import page

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_MAX_REQUEST_BYTES = 1 << 19


def application(api: Api, token: str) -> Starlette:
    html = page().encode()

    def refusal(request: Request) -> Response | None:
        if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
            return PlainTextResponse("Open the whole address that trainer watch printed, with its token.", 403)
        if request.headers.get("origin") not in (None, f"http://{request.headers['host']}"):
            return PlainTextResponse("Only this server's own page may ask it.", 403)
        return None

    async def serve_page(request: Request) -> Response:
        return refusal(request) or HTMLResponse(html, headers=_HEADERS)

    async def serve_api(request: Request) -> Response:
        if refused := refusal(request):
            return refused
        try:
            if not 0 < int(request.headers.get("content-length", 0)) <= _MAX_REQUEST_BYTES:
                raise UsageError(f"a request should be a JSON object of up to {_MAX_REQUEST_BYTES >> 10} KiB")
            reply = await run_in_threadpool(api.handle, request.path_params["endpoint"], await request.json())
            return JSONResponse(reply, headers=_HEADERS)
        except (TrainerError, OSError, ValueError, TypeError, OverflowError, RecursionError) as error:
            return JSONResponse({"error": str(error).encode(errors="replace").decode()}, headers=_HEADERS)

    routes = [Route("/", serve_page), Route("/api/{endpoint}", serve_api, methods=["POST"])]
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"], www_redirect=False)
    return Starlette(routes=routes, middleware=[hosts])


def _read_ahead(folders: Folders) -> None:
    """Reads the history that the page shows first, while the browser starts."""
    with suppress(OSError):
        if roots := [each for each in folders.all().values() if each.parent is None]:
            roots[-1].history()


def serve(paths: Sequence[Path], port: int, announce: Callable[[str], Any]) -> None:
    """Serves the page until Ctrl-C. `announce` gets the address once it can be opened."""
    token = secrets.token_urlsafe(24)
    folders = Folders(paths, may_wait=True)
    jobs = Jobs(folders)
    app = application(Api(folders, jobs), token)
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UsageError(f"cannot listen on port {port}: {error.strerror}; give another --port, or none") from None
    # Connections inherit this. asyncio would not set it, and each answer would then wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=_read_ahead, args=(folders,), daemon=True).start()
    with listener, closing(jobs):
        announce(f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}")
        config = uvicorn.Config(app, log_level="error", ws="none", lifespan="off", timeout_graceful_shutdown=1)
        uvicorn.Server(config).run([listener])
