"""Local copies of files that are named by a URL or an `hf://` path, and of hub data sets."""

import glob
import hashlib
import logging
import re
import string
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from lit_adapt.errors import UserError, abbreviate_text
from lit_adapt.formats.in_memory import save_data
from lit_adapt.progress import create_progress_bar

logger = logging.getLogger(__name__)

DOWNLOADS_DIRECTORY = "downloads"
_TIMEOUT_SECONDS = 30
_HUB_SPLIT = re.compile(
    r"hf://datasets/(?P<id>(?:[\w.-]+/)?[\w.-]+)(?:@(?P<revision>[^:]+))?"
    r"(?::(?P<subset>[^:\[]+))?:(?P<split>\w[^/]*)"
)
_MIN_DATASETS_VERSION = 4
"""Earlier versions can run a repository's loading script."""


def resolve_local_path(name: str, cache_dir: Path, *, refresh: bool) -> str:
    """Return the local path or glob for `name`, downloading it into `cache_dir` if it is remote.

    Without `refresh`, a cached copy is used without a request to the server.
    """
    hub_split = _HUB_SPLIT.fullmatch(name)
    if name.startswith("hf://") and not hub_split:
        return _download_from_hub(name, refresh)
    if not (hub_split or name.lower().startswith(("http://", "https://"))):
        return name
    url_directory = cache_dir / DOWNLOADS_DIRECTORY / _compute_digest(name.encode())
    copies = [path for path in url_directory.glob("*/*") if not path.name.startswith(".")]
    cached_path = max(copies, key=lambda path: path.parent.stat().st_mtime_ns, default=None)
    if cached_path and not refresh:
        return str(cached_path)
    return str(
        _download_split(hub_split, url_directory)
        if hub_split
        else _download_url(name, url_directory, cached_path)
    )


def _download_split(hub_split: re.Match[str], url_directory: Path) -> Path:
    """Load the data set that `_HUB_SPLIT` matched, and return the path of its copy in `url_directory`."""
    if not find_spec("datasets") or int(version("datasets").partition(".")[0]) < _MIN_DATASETS_VERSION:
        raise UserError(
            f"{hub_split[0]} needs a recent version of the datasets library. "
            "Install lit-adapt[datasets], or name a file, as in hf://datasets/OWNER/NAME/FILE."
        )
    import datasets

    try:
        # With the scheme, a local directory or a packaged loader such as `csv` cannot shadow the id.
        dataset = datasets.load_dataset(
            f"hf://datasets/{hub_split['id']}",
            hub_split["subset"],
            split=hub_split["split"],
            revision=hub_split["revision"],
        )
    except Exception as error:  # the library and its HTTP client raise many unrelated types
        cause = abbreviate_text(" ".join(str(error).split()), 400).removesuffix(".")
        raise UserError(
            f"Cannot load {hub_split[0]}: {cause}. Write hf://datasets/OWNER/NAME:SPLIT or "
            "NAME:SUBSET:SPLIT, and check the network; a private data set needs `hf auth login`."
        ) from error
    return save_data(dataset, url_directory, f"{hub_split['id']}-{hub_split['split']}")


def _download_from_hub(name: str, refresh: bool) -> str:
    """Return the path or glob, in the hub's cache, of the `hf://` path `name`."""
    import huggingface_hub as hub

    try:
        uri = hub.parse_hf_uri(name.rstrip("/"))
        path = uri.path_in_repo
        options: dict[str, Any] = {"repo_type": uri.type, "revision": uri.revision}
        if not glob.has_magic(path) and PurePosixPath(path).suffix:
            cached_path = None if refresh else hub.try_to_load_from_cache(uri.id, path, **options)
            return (
                cached_path if isinstance(cached_path, str) else hub.hf_hub_download(uri.id, path, **options)
            )
        patterns = [path.replace("**/", "*"), f"{path}/*"] if path else None
        return f"{hub.snapshot_download(uri.id, allow_patterns=patterns, **options)}/{path}"
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot download {name} ({type(error).__name__}). Write hf://datasets/OWNER/NAME/FILE, and "
            "check the network; a private file needs `hf auth login`."
        ) from error


def _download_url(url: str, url_directory: Path, cached_path: Path | None) -> Path:
    """Return an up-to-date copy of `url` in `url_directory`, or `cached_path` on a network or 5xx error."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    redacted_url = url.partition("?")[0].rpartition("@")[2]  # userinfo and query may be secret
    try:
        response = urlopen(
            Request(quote(url, safe=string.punctuation), headers={"User-Agent": "lit-adapt"}),
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, ValueError, HTTPException) as error:
        cause = getattr(error, "reason", type(error).__name__)
        if cached_path and not (isinstance(error, HTTPError) and error.code < 500):
            logger.warning("The request for %s failed (%s), so its cached copy is used.", redacted_url, cause)
            return cached_path
        raise UserError(f"Cannot download {redacted_url}: {cause}. Check the URL and the network.") from None
    with response:
        if response.headers.get_content_type() == "text/html":
            raise UserError(f"{redacted_url} is a web page. Give the URL of the raw file.")
        try:
            return _save_response(response, url, url_directory)
        except (HTTPException, ConnectionError, TimeoutError):
            raise UserError(f"The download of {redacted_url} is incomplete. Run the command again.") from None


def _save_response(response: Any, url: str, url_directory: Path) -> Path:
    """Save the body of `response` under `url_directory`, unless that version is there, and return its path.

    Each version has its own subdirectory, so that a queued job keeps the version that it was planned with.
    """
    from http.client import IncompleteRead

    remote_name = response.headers.get_filename() or unquote(urlsplit(url).path)
    name = PurePosixPath(remote_name.replace("\0", "")).name.lstrip(".")[-100:] or "download"
    cache_validators = [
        response.headers.get(header) for header in ("ETag", "Last-Modified", "Content-Length")
    ]
    has_validator = any(cache_validators[:2])  # the length alone does not identify a version
    target_path = url_directory / _compute_digest(repr(cache_validators).encode()) / name
    if not (has_validator and target_path.exists()):
        url_directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=url_directory, prefix=".") as temporary_directory:
            hasher = hashlib.sha256()
            partial_path = Path(temporary_directory, ".partial")
            with (
                partial_path.open("wb") as file,
                create_progress_bar(name, response.length, "B", delay=2) as progress_bar,
            ):
                while block := response.read(2**20):
                    hasher.update(block)
                    progress_bar.update(file.write(block))
            if response.length:
                raise IncompleteRead(b"", response.length)
            if not has_validator:
                target_path = url_directory / hasher.hexdigest()[:20] / name
            if not target_path.exists():
                target_path.parent.mkdir(exist_ok=True)
                partial_path.replace(target_path)
    target_path.parent.touch()  # the modification time identifies the latest version
    return target_path


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
