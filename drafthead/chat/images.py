"""The images of a prompt: read from inline data, a file or a URL, checked against limits, and named by their hash."""

import base64
import binascii
import hashlib
import io
import re
import time
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from os import PathLike, fsdecode
from os.path import realpath
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
import PIL.Image

from drafthead.runtime.errors import InputError, first_line, require
from drafthead.runtime.files import read_bytes, user_path

MAX_IMAGES, MAX_BYTES, MAX_PIXELS = 64, 32 << 20, 64_000_000  # images in one conversation, and the size of each
MAX_ASPECT_RATIO = 200  # a processor that enlarges the short side would make a thinner image huge
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow knows many more, and runs another program for some
ANY_HOST = "*"
_FETCH_SECONDS, _MAX_REDIRECTS = 30.0, 5
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR)[\w+/]{20}")  # how the formats begin in base64
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|heic|avif)\s*$", re.IGNORECASE)


@dataclass(frozen=True)
class Image:
    """Hashes see only `sha256`, so an image is the same wherever it came from."""

    sha256: str
    source: bytes | Path = field(compare=False, repr=False)  # a file is read again when needed, to save memory
    # What the processor made of it, by its options.
    expansions: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        content = read_bytes(self.source, "image", MAX_BYTES + 1)
        require(
            hashlib.sha256(content).hexdigest() == self.sha256,
            f"The image {self.source} has changed since it was first read. Restore it, or delete it and run again.",
        )
        return content

    def pixels(self) -> PIL.Image.Image:
        """Upright and in RGB, as transformers loads a file."""
        from transformers.image_utils import load_image

        with _opened(self.read()) as opened:
            loaded: PIL.Image.Image = load_image(opened)
            return loaded

    def location(self) -> str:
        """A source from which an `ImageReader` reads it again."""
        return self.data_url() if isinstance(self.source, bytes) else str(self.source)

    def data_url(self) -> str:
        with _opened(content := self.read()) as opened:
            return f"data:{opened.get_format_mimetype()};base64,{base64.b64encode(content).decode()}"  # type: ignore[attr-defined]


def is_image_source(value: Any) -> bool:
    """Whether a column's value plainly stands for an image. A column of that name may also hold a container's tag."""
    if isinstance(value, str):
        return any(each.match(value.strip()) for each in (_DATA_URL, _BARE_BASE64, _URL)) or names_image_file(value)
    return isinstance(value, bytes) or (isinstance(value, Mapping) and bool(value.keys() & {"bytes", "path", "url"}))


def listed_images(value: Any) -> list[Any]:
    """A list of images, or one that was given in the place of a list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if isinstance(value, PIL.Image.Image | PathLike) or is_image_source(value) else []


def names_image_file(text: str) -> bool:
    return bool(_FILE_NAME.search(text[-100:]))


@dataclass(frozen=True)
class ImageReader:
    """What a caller's images may come from. By default that is inline data alone. Errors are phrases about a row."""

    folder: Path | None = None  # where relative paths start; with None, no file is opened
    roots: Sequence[Path] | None = None  # if given, a file must lie in one of these folders
    hosts: Collection[str] = ()  # those from which a URL is fetched
    url_advice: str = "give its content instead"
    max_images: int = MAX_IMAGES
    max_pixels: int = MAX_PIXELS

    def read_all(self, sources: Sequence[Any]) -> list[Image]:
        require(len(sources) <= self.max_images, f"it has more images than the limit of {self.max_images:,}")
        return [self.read(source) for source in sources]

    def read(self, source: Any) -> Image:
        """`source` is a URL, a path, base64, bytes, a Pillow image, or a mapping that holds one of those."""
        while isinstance(source, Mapping):
            keys = ("bytes", "base64", "data", "image_url", "url", "path", "image", "source")
            source = next((source[key] for key in keys if source.get(key) is not None), None)
        if isinstance(source, PIL.Image.Image):
            self._check_size(*source.size)
            return self._checked(_as_png(source))
        if isinstance(source, PathLike):
            return self._from_file(fsdecode(source))
        if isinstance(source, bytes):
            return self._checked(source)
        require(
            isinstance(source, str | None),
            f"an image is of type {type(source).__name__}, and not a path, a URL, bytes or a Pillow image",
        )
        require(source and source.strip(), "an image has no content, path or URL")
        source = source.strip()
        if (header := _DATA_URL.match(source)) or _BARE_BASE64.match(source):
            return self._checked(_from_base64(source[header.end() if header else 0 :]))
        require(not source.lower().startswith("data:"), "an image's data URL is not in base64")
        if source.lower().startswith("file://"):
            return self._from_file(url2pathname(source[len("file://") :]))
        return self._checked(self._fetch(source)) if _URL.match(source) else self._from_file(source)

    def _from_file(self, name: str) -> Image:
        require(self.folder, f"an image is not inline data; {self.url_advice}")
        require(name.isprintable() and len(name) < 4096, "an image's path is not valid")
        assert self.folder
        path = (self.folder / user_path(name)).absolute()
        try:
            if "\\" in name and not path.exists():  # the row was written on Windows
                path = (self.folder / name.replace("\\", "/")).absolute()
            real = Path(realpath(path))  # before Python 3.13, `resolve` raises RuntimeError for a loop of links
            require(
                self.roots is None or any(real.is_relative_to(realpath(root)) for root in self.roots),
                "an image lies outside the folder of images; name that with ::image_folder=",
            )
            require(path.is_file(), f"the image {path} does not exist, or is not a file")
            with path.open("rb") as file:
                return replace(self._checked(file.read(MAX_BYTES + 1)), source=path)
        except OSError as error:
            raise InputError(f"the image {path} cannot be read ({error.strerror})") from None

    def _fetch(self, url: str) -> bytes:
        """Messages name only the host, since a URL may hold a key. A redirect must stay among the allowed hosts."""
        deadline = time.monotonic() + _FETCH_SECONDS
        for _ in range(1 + _MAX_REDIRECTS):
            host = self._allowed_host(url)
            # A compressed answer could unpack to any size, and images are compressed already.
            options: dict[str, Any] = {"headers": {"Accept-Encoding": "identity"}, "timeout": _FETCH_SECONDS}
            try:
                with httpx.stream("GET", url, **options) as response:
                    if response.next_request:
                        url = str(response.next_request.url)
                        continue
                    require(response.is_success, f"{host} answers an image's URL with status {response.status_code}")
                    content = bytearray()
                    for chunk in response.iter_raw():
                        content += chunk
                        require(time.monotonic() < deadline, f"{host} takes over {_FETCH_SECONDS:.0f} s for an image")
                        if len(content) > MAX_BYTES:
                            break
                    return bytes(content)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise InputError(f"an image cannot be fetched from {host} ({type(error).__name__})") from None
        raise InputError(f"an image's URL redirects more than {_MAX_REDIRECTS} times")

    def _allowed_host(self, url: str) -> str:
        require(self.hosts or self.folder, f"an image is not inline data; {self.url_advice}")
        try:
            host = httpx.URL(url).host
            is_http = urlsplit(url).scheme in ("http", "https")
        except (httpx.InvalidURL, ValueError):
            raise InputError("an image's URL is not valid") from None
        require(host and is_http, "an image's URL must begin with http:// or https://")
        require(
            {ANY_HOST, host} & {each.lower() for each in self.hosts},
            f"an image is on {host[:100]}, from which none is fetched; {self.url_advice}",
        )
        return host

    def _checked(self, content: bytes) -> Image:
        """Only the header is decoded, so an image past the limits takes no memory."""
        require(len(content) <= MAX_BYTES, f"an image is larger than the limit of {MAX_BYTES >> 20} MiB")
        with _opened(content) as opened:
            self._check_size(*opened.size)
        sha256 = hashlib.sha256(content).hexdigest()
        # A server's clients share nothing, since one could tell by the time that it saves what another has sent.
        return Image(sha256, content, _shared_expansions(sha256) if self.folder else {})

    def _check_size(self, width: int, height: int) -> None:
        require(width * height <= self.max_pixels, f"an image has more pixels than the limit of {self.max_pixels:,}")
        require(
            0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height),
            f"an image's sides differ by more than the limit of {MAX_ASPECT_RATIO} to 1",
        )


@lru_cache(maxsize=4096)
def _shared_expansions(sha256: str) -> dict[str, Any]:
    """Data sets often ask several questions about one image, and processing it takes far longer than a row's text."""
    return {}


def _from_base64(text: str) -> bytes:
    compact = "".join(text.split()).rstrip("=")  # some encoders wrap their lines, or leave out the padding
    try:
        return base64.b64decode(compact + "=" * (-len(compact) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise InputError("an image is not valid base64") from None


def _as_png(image: PIL.Image.Image) -> bytes:
    from transformers.image_utils import load_image

    with _decoding():  # Pillow reads an opened file only now
        load_image(image).save(content := io.BytesIO(), "PNG", compress_level=1)
    return content.getvalue()


@contextmanager
def _opened(content: bytes) -> Iterator[PIL.Image.Image]:
    with _decoding(), PIL.Image.open(io.BytesIO(content), formats=FORMATS) as opened:
        yield opened


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (InputError, MemoryError):
        raise
    except PIL.UnidentifiedImageError:
        raise InputError(f"an image is in none of the formats {', '.join(FORMATS)}") from None
    except PIL.Image.DecompressionBombError:
        raise InputError("an image has more pixels than the limit") from None
    except Exception as error:  # Pillow's decoders raise errors of many types
        raise InputError(f"an image is damaged ({first_line(error)})") from None
