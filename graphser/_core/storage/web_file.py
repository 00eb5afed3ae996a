"""Reads an object over HTTP, with the session and the options of fsspec's driver.

The driver's own file hides the headers of a response, which tell the object's size and version, and whether
the server has heeded the range.
"""

import asyncio
import os
import re
import tempfile
import threading
from collections.abc import Coroutine
from functools import partial
from typing import IO, Any, TypeVar

from aiohttp import ClientResponse
from multidict import CIMultiDict

from graphser._core.storage import web
from graphser._core.storage.pacing import Pacer
from graphser._core.storage.remote import Options, file_system
from graphser._core.storage.remote_file import RemoteFile

T = TypeVar("T")

_CONTENT_RANGE = re.compile(r"bytes[ =](?:(?P<start>\d+)-\d+|\*)(?:/(?P<size>\d+))?")
_PARTIAL_CONTENT = 206
_BEYOND_THE_END = 416


class WebFile(RemoteFile):
    """An object on a web server. One that ignores ranges is downloaded from the start, as far as needed.

    Requests run on fsspec's event loop. It never writes into a caller's memory, which may be gone by then.
    """

    def _open(self, options: Options) -> None:
        protocol = self._url.partition(":")[0]
        # fsspec is not shown the URL, in which it would take any :: for a chain of file systems.
        self._system, _path = file_system(f"{protocol}://", web.with_defaults(options, protocol))
        self._pacer = Pacer(web.setback_of)
        self._told_size: int | None = None
        self._has_ranges = True
        self._download_lock = threading.Lock()  # over the next two
        self._download: ClientResponse | None = None
        self._downloaded: IO[bytes] | None = None  # a temporary file
        self._resources.callback(self._drop_download)

    def _find_size(self) -> int:
        if self._told_size is None and self._has_ranges:
            self._pacer.run(lambda: self._call(self._ask_for_size()))
        if self._told_size is not None:
            return self._told_size
        self._has_ranges = False  # only the end of a download tells the size now
        return self._pacer.run(partial(self._download_to, None)).tell()

    def _fetch(self, start: int, end: int) -> list[bytes]:
        pieces: list[bytes] = []
        while start < end:  # a server may send less than it was asked for
            more = self._pacer.run(partial(self._fetch_some, start, end))
            pieces += more
            start += sum(map(len, more))
            if not more or start == self._told_size:
                break
        return pieces

    def _fetch_some(self, start: int, end: int) -> list[bytes]:
        if self._has_ranges:
            pieces = self._call(self._get_range(start, end))
            if pieces is not None:
                return pieces
            self._has_ranges = False
            self.read_ahead = 1
        with self._download_lock:
            downloaded = self._download_to(end)
            downloaded.seek(start)
            data = downloaded.read(end - start)
        return [data] if data else []

    def _download_to(self, end: int | None) -> IO[bytes]:
        """Stream the object into a temporary file, at least up to `end`. After a failure it starts anew."""
        try:
            if self._download is None or self._downloaded is None:
                self._download = self._call(self._get_whole())
                self._downloaded = tempfile.TemporaryFile()  # noqa: SIM115
            self._downloaded.seek(0, os.SEEK_END)
            while end is None or self._downloaded.tell() < end:
                piece = self._call(self._download.content.readany())
                if not piece:
                    break
                self._downloaded.write(piece)
        except BaseException:
            self._drop_download()
            raise
        return self._downloaded

    def _drop_download(self) -> None:
        if self._download is not None:
            self._system.loop.call_soon_threadsafe(self._download.close)
        if self._downloaded is not None:
            self._downloaded.close()
        self._download = self._downloaded = None

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._pacer.wait_for(asyncio.run_coroutine_threadsafe(coroutine, self._system.loop))

    async def _get_range(self, start: int, end: int) -> list[bytes] | None:
        """Return the pieces of a range, or None if the server answers with something else."""
        async with await self._request("GET", Range=f"bytes={start}-{end - 1}") as response:
            if response.status == _BEYOND_THE_END:
                return []
            response.raise_for_status()
            content_range = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
            if content_range:
                self._observe(response, int(content_range["size"]) if content_range["size"] else None)
                is_the_range = content_range["start"] == str(start)
            else:  # some servers send a range without saying which
                self._observe(response, None)
                is_the_range = response.status == _PARTIAL_CONTENT or response.content_length == end - start
            if not is_the_range or _is_compressed(response):
                return None
            return await _read_at_most(response, end - start)

    async def _get_whole(self) -> ClientResponse:
        response = await self._request("GET")
        response.raise_for_status()
        self._observe(response, response.content_length)
        return response

    async def _ask_for_size(self) -> None:
        async with await self._request("HEAD") as response:
            if response.ok:  # a URL that is signed for GET is refused
                self._observe(response, response.content_length)

    async def _request(self, method: str, **own_headers: str) -> ClientResponse:
        options = dict(self._system.kwargs)
        headers = CIMultiDict(options.pop("headers", None) or {})
        headers.setdefault("Accept-Encoding", "identity")  # a range of compressed bytes is of no use
        headers.update(own_headers)
        session = await self._system.set_session()
        url = self._system.encode_url(web.sendable(self._url))
        return await session.request(method, url, headers=headers, **options)

    def _observe(self, response: ClientResponse, size: int | None) -> None:
        """Take note of the size and the version that a response tells."""
        if _is_compressed(response):
            size = None  # it is that of the compressed bytes
        if self._told_size is None:
            self._told_size = size
        tag = response.headers.get("ETag") or response.headers.get("Last-Modified")
        self._version.observe({"size": size, "tag": tag and tag.removeprefix("W/")})


def _is_compressed(response: ClientResponse) -> bool:
    return response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate", "br", "zstd")


async def _read_at_most(response: ClientResponse, size: int) -> list[bytes]:
    """Return the start of a body in the pieces in which it arrives, which spares a copy."""
    pieces = []
    async for piece in response.content.iter_any():
        if size <= 0:
            break
        pieces.append(piece[:size])
        size -= len(piece)
    return pieces
