"""Fits images to a provider. One that is refused stays in the history, and breaks every turn."""

import threading
from dataclasses import dataclass
from io import BytesIO
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from toolsched.core.calls import Media, Result
from toolsched.formats.limits import ProviderLimits

if TYPE_CHECKING:
    from PIL.Image import Image

# Anthropic's limits, which are the lowest. It takes 8,000 pixels only until a conversation has
# over 20 images, and one reply cannot know how many there will be.
_LONGEST_SIDE = 2000
_LARGEST_BYTES = 3_750_000  # 5 MB in base64
_MOST_PIXELS = 85_000_000  # 340 MB when decoded

_SENT_AS_IS = {"PNG": "image/png", "JPEG": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}
_READABLE = (*_SENT_AS_IS, "BMP", "TIFF", "AVIF", "ICO")  # not all: for EPS, Pillow runs a program


@dataclass(frozen=True)
class _Picture:
    """The forms in which an image can be sent, best first, and what the model must know of it."""

    forms: tuple[Media, ...] = ()
    note: str = ""


_pictures: WeakKeyDictionary[Media, _Picture] = WeakKeyDictionary()


def is_image(media: Media) -> bool:
    """Whether it belongs in `Result.images`.

    This decodes the image and keeps its forms, so that `Album.fit` need not do so on the loop.
    """
    is_labelled = media.mime_type in _SENT_AS_IS.values() and len(media.data) <= _LARGEST_BYTES
    return bool(_picture(media).forms) or is_labelled


class Album:
    """The images of one reply. They get half a request, which must hold the history too."""

    def __init__(self, limits: ProviderLimits) -> None:
        self._types = limits.image_types
        self._images_left = limits.images // 2
        self._bytes_left = limits.request_bytes // 2 * 3 // 4  # base64 adds a third
        self._lock = threading.Lock()

    def fit(self, result: Result) -> Result:
        """A copy with the images that the provider takes, and a line on any that differ."""
        if not (result.images and self._types):
            return result
        shown, notes = [], dict[str, list[int]]()
        for number, image in enumerate(result.images, 1):
            picture = _picture(image)
            form = next((each for each in picture.forms if each.mime_type in self._types), None)
            note = picture.note
            if form and result.status != "ok":
                note = "not shown, as an error holds only text"
            elif form and not self._take(form):
                note = "not shown, as this reply has no room for more; ask for fewer at a time"
            elif form:
                shown.append(form)
            if note:
                notes.setdefault(note, []).append(number)
        lines = [f"[{_named(numbers)}: {note}]" for note, numbers in notes.items()]
        output = "\n".join(filter(None, [result.output, *lines]))
        return result.model_copy(update={"output": output, "images": shown})

    def _take(self, form: Media) -> bool:
        with self._lock:
            if has_room := self._images_left > 0 and len(form.data) <= self._bytes_left:
                self._images_left -= 1
                self._bytes_left -= len(form.data)
        return has_room


def _named(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"images {numbers[0]} to {numbers[-1]}"
    return f"image{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _picture(media: Media) -> _Picture:
    if (picture := _pictures.get(media)) is None:
        try:
            picture = _read(media.data)
        except Exception:  # a decoder may raise anything
            picture = _Picture(note="not shown, as it is empty, broken or too large to open")
        _pictures[media] = picture
    return picture


def _read(data: bytes) -> _Picture:
    from PIL import Image, ImageOps

    Image.open(BytesIO(data), formats=_READABLE).verify()  # checksums, which loading skips
    image: Image.Image = Image.open(BytesIO(data), formats=_READABLE)
    if image.width * image.height > _MOST_PIXELS:
        raise ValueError("too many pixels")
    kind = "JPEG" if image.format == "MPO" else image.format or ""  # a camera's JPEG
    is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
    image.load()

    forms = []
    is_small = max(image.size) <= _LONGEST_SIDE and len(data) <= _LARGEST_BYTES
    if kind in _SENT_AS_IS and is_small and not is_animated:
        forms.append(Media(data=data, mime_type=_SENT_AS_IS[kind]))
        if kind != "GIF":
            return _Picture(tuple(forms))

    ImageOps.exif_transpose(image, in_place=True)
    width, height = image.size
    image = _in_eight_bits(image)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    notes = ["only its first frame is shown"] if is_animated else []
    if image.size != (width, height):
        notes.append(f"scaled from {width}x{height} to {image.width}x{image.height} pixels")
    return _Picture((*forms, _encoded(image, is_photo=kind == "JPEG")), "; ".join(notes))


def _in_eight_bits(image: "Image") -> "Image":
    if image.mode.startswith(("I", "F")):  # converting would clip these to black or white
        image = image.convert("F")
        low, high = image.getextrema()
        assert isinstance(low, float) and isinstance(high, float)
        scale = 255 / (high - low or 1)
        return image.point(lambda level: (level - low) * scale).convert("L")
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _encoded(image: "Image", *, is_photo: bool) -> Media:
    """A PNG, which keeps text sharp, or a JPEG for a photo and for what is too large as a PNG."""
    from PIL import Image

    if not is_photo:
        image.save(file := BytesIO(), "PNG")
        if file.tell() <= _LARGEST_BYTES:
            return Media(data=file.getvalue(), mime_type="image/png")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image if image.mode == "RGBA" else None)
    page.save(file := BytesIO(), "JPEG", quality=80)
    if file.tell() > _LARGEST_BYTES:
        raise ValueError("too many bytes")
    return Media(data=file.getvalue(), mime_type="image/jpeg")
