"""Who may call the HTTP server: the holders of a key, and the web pages of allowed origins."""

import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from hocket.runtime.frontend.callers import ANYONE
from hocket.runtime.http.failures import failure, is_anthropic_path
from hocket.runtime.service.service import Service

OPEN_PATHS = ("/health", "/ping", "/metrics")
# A name that no DNS server can point at another machine, with any port.
_FIXED_HOST = re.compile(r"(([\w.-]+\.)?localhost|[0-9.]+|\[[0-9a-f:.]+\])(:[0-9]+)?")


def guarded(routes: ASGIApp, service: Service, allowed_origins: Sequence[str]) -> ASGIApp:
    """The routes find the request's caller in `scope["user"]`, which is None if it gave no valid key."""

    async def check_key(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_PATHS or scope["user"] is not None:
            return await routes(scope, receive, send)
        header = "x-api-key: KEY" if is_anthropic_path(scope["path"]) else "Authorization: Bearer KEY"
        await failure(HTTPException(401, f"Send the API key, as `{header}`."), scope["path"])(scope, receive, send)

    # CORS comes before the key, because a preflight carries none, and a page must be able to read a 401.
    admitted: ASGIApp = check_key
    if allowed_origins:
        admitted = CORSMiddleware(
            check_key,
            allow_origins=allowed_origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )

    async def check_page(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scope["user"] = service.authenticate(headers.get("authorization"))
        if scope["user"] is None and "x-api-key" in headers:  # the key header of Anthropic's API
            scope["user"] = service.authenticate(f"Bearer {headers['x-api-key']}")
        if not _is_foreign_page(scope, headers, allowed_origins):
            return await admitted(scope, receive, send)
        refusal = HTTPException(403, "This web page may not call the server. Add its origin to --allowed-origins.")
        await failure(refusal, scope["path"])(scope, receive, send)

    return check_page


def _is_foreign_page(scope: Scope, headers: Headers, allowed_origins: Sequence[str]) -> bool:
    if "*" in allowed_origins:
        return False
    # A browser sends no key on its own, so a page that has one was given it. A list of origins binds it all the same.
    has_key = scope["user"] not in (None, ANYONE)
    if has_key and not allowed_origins:
        return False

    # With DNS rebinding, a foreign page points its own name at this server. Its Origin and Host then agree.
    host = headers.get("host", "").lower()
    host_is_fixed = bool(_FIXED_HOST.fullmatch(host))
    own_origins = {f"http://{host}", f"https://{host}"}
    if "origin" in headers:
        origin = headers["origin"]
        return origin not in allowed_origins and not (host_is_fixed and origin in own_origins)

    # Browsers put Origin on every POST, but not on such a page's GET. A reverse proxy also passes on a foreign Host,
    # so only the marks of a browser tell the two apart.
    if has_key or host_is_fixed or own_origins & set(allowed_origins):
        return False
    is_browser = headers.get("user-agent", "").startswith("Mozilla/") or "referer" in headers
    reads_data = scope["method"] == "GET" and scope["path"] not in ("/health", "/ping")
    return is_browser and reads_data and ipaddress.ip_address(scope["server"][0]).is_loopback
