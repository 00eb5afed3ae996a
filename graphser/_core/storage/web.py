"""How graphser speaks HTTP: its defaults for fsspec's driver, and the failures that are worth a retry."""

import contextlib
import email.utils
import re
import time
import urllib.parse
from typing import Any

import aiohttp
import fsspec.config
from yarl import URL

from graphser._core.storage.pacing import Setback
from graphser._core.storage.remote import Options

STALL = 30  # seconds without a byte, after which a request has failed

_ORIGIN = re.compile(r"\w+://[^/?#]*")
_LONE_PERCENT = re.compile(r"%(?![0-9A-Fa-f]{2})")
_DELIMITERS = "%:/?#[]@!$&'()*+,;="  # a URL may hold these as they are (RFC 3986)

_OVERLOADED = (429, 503)
_LASTING_SERVER_ERRORS = (501, 505)  # it lacks the method, or the version of HTTP


def with_defaults(options: Options, protocol: str) -> dict[str, Any]:
    """Return storage options with graphser's defaults for HTTP, under the user's and under fsspec's own."""
    options = options or {}
    configured = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})
    defaults = {"encoded": True, "get_client": _new_session}
    # fsspec takes a protocol's options from under its name, and lets those at the top win over them.
    return options | {protocol: defaults | configured | options.get(protocol, {})}


def sendable(url: str) -> str:
    """Quote what a URL cannot hold, such as a space. The rest stays as it is, since it may be signed."""
    origin = _ORIGIN.match(url)
    assert origin
    target = _LONE_PERCENT.sub("%25", url[origin.end() :])
    quoted = urllib.parse.quote(target, safe=_DELIMITERS, errors="surrogateescape")
    return str(URL(origin[0])) + quoted  # a host has rules of its own


async def _new_session(**client_kwargs: Any) -> aiohttp.ClientSession:
    """Make a session that gives up on a stall, not on a long download, and follows redirects as they are."""
    defaults: dict[str, Any] = {"requote_redirect_url": False}
    if not client_kwargs.keys() & {"read_timeout", "conn_timeout"}:  # older spellings, which exclude this one
        defaults["timeout"] = aiohttp.ClientTimeout(total=None, sock_connect=STALL, sock_read=STALL)
    middlewares = (_quote_request, *client_kwargs.pop("middlewares", ()))
    return aiohttp.ClientSession(**(defaults | client_kwargs), middlewares=middlewares)


async def _quote_request(request: aiohttp.ClientRequest, send: Any) -> aiohttp.ClientResponse:
    """Make the URL of each request sendable, also one that a redirect has named."""
    request.url = URL(sendable(str(request.url)), encoded=True)
    return await send(request)


def setback_of(error: BaseException) -> Setback | None:
    """Return what a failure asks of a retry, or None if it would only happen again."""
    if isinstance(error, FileNotFoundError) and error.__cause__:  # fsspec's word for any failure to open
        error = error.__cause__
    if isinstance(error, aiohttp.ClientResponseError):
        may_pass = error.status in (408, 429) or error.status >= 500
        if not may_pass or error.status in _LASTING_SERVER_ERRORS:
            return None
        retry_after = error.headers.get("Retry-After", "") if error.headers else ""
        return Setback(error.status in _OVERLOADED, _seconds(retry_after))
    if isinstance(error, aiohttp.ClientSSLError | aiohttp.ServerFingerprintMismatch):
        return None
    if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | TimeoutError):
        return Setback()
    return None


def _seconds(retry_after: str) -> float:
    """Return the wait that a Retry-After header asks for, as seconds or as a date. Nonsense asks for none."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    with contextlib.suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(retry_after):
            return email.utils.mktime_tz(date) - time.time()
    return 0
