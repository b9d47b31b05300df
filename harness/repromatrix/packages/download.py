"""Fetching a wheel: whole, or only the members that are read."""

import contextlib
import hashlib
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO, Any
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import requests
import urllib3.exceptions
from remotezip import RemoteZip, RemoteZipError

from repromatrix.disk.files import cache_dir
from repromatrix.packages.releases import TIMEOUT, WheelLink, outage


def _request_options(url: str, indexes: Iterable[str]) -> dict[str, Any]:
    """A file gets the credentials of an index on its own host, and of no other."""
    auth = None
    for index in map(urlsplit, indexes):
        if index.username and index.netloc.rpartition("@")[2] == urlsplit(url).netloc:
            auth = auth or (unquote(index.username), unquote(index.password or ""))
    headers = {"Accept-Encoding": "identity"}
    return {"auth": auth, "headers": headers, "timeout": TIMEOUT, "allow_redirects": True}


@contextlib.contextmanager
def download(url: str, sha256: str | None, indexes: Iterable[str]) -> Iterator[IO[bytes]]:
    """Yield the whole file, hash checked, in an unnamed file that cannot be left behind."""
    if not url.startswith(("http://", "https://")):
        with open(url2pathname(urlsplit(url).path), "rb") as local:
            yield local
        return
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_dir()) as file:  # /tmp may be memory
        sha = hashlib.sha256()
        try:
            with requests.get(url, stream=True, **_request_options(url, indexes)) as response:
                response.raise_for_status()
                for block in response.iter_content(1 << 20):
                    sha.update(block)
                    file.write(block)
        except requests.RequestException as error:
            raise outage(error) from None
        if sha256 not in (None, sha.hexdigest()):
            name = unquote(urlsplit(url).path.rpartition("/")[2])
            raise outage(f"{name} arrived with another hash than it is listed with.")
        file.seek(0)
        yield file


@contextlib.contextmanager
def open_remotely(link: WheelLink) -> Iterator[zipfile.ZipFile | None]:
    """Yield the wheel as a zip read by HTTP Range requests, or None if those do not work."""
    with requests.Session() as session:
        archive = None
        with contextlib.suppress(RemoteZipError, zipfile.BadZipFile, OSError):
            # Not every server takes a range that counts from the end.
            options = _request_options(link.file.url, [link.index_url])
            options["support_suffix_range"] = False
            archive = RemoteZip(link.file.url, session=session, **options)
        try:
            yield archive
        except (RemoteZipError, urllib3.exceptions.HTTPError):
            raise outage(f"it stopped serving parts of {link.file.filename}.") from None
        finally:
            if archive:
                archive.fp.close()
