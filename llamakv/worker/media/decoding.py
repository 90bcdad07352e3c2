"""Files to pixels and samples, within limits. llama.cpp gets only those, and parses no file.

Each function raises ValueError with the rest of a sentence about the part.
"""

import contextlib
import importlib
import io
import re
import wave
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from llamakv.prompt.media.parts import media_type
from llamakv.worker.media import ffmpeg

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 70_000_000
MOST_ASPECT = 200
SHORTEST_AUDIO_SECONDS, LONGEST_AUDIO_SECONDS = 0.1, 600
LONGEST_VIDEO_SECONDS = 120
FRAMES_PER_SECOND = 2
LONGEST_FRAME_SIDE = 640

_RATES = range(4000, 192_001)
_PLUGINS = {f"image/{name.lower()}": name for name in ("Png", "Jpeg", "Gif", "WebP", "Bmp")}
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_FRAME = re.compile(rb"P6\n(\d+) (\d+)\n255\n")


def picture(data: bytes) -> "Image":
    """Upright, in RGB, and on white where it was transparent."""
    from PIL import ExifTags, Image

    if (name := _PLUGINS.get(media_type(data))) is None:
        raise ValueError("is not a PNG, JPEG, WebP, GIF or BMP image. Convert it to one")
    # Image.open would try every format, and print a warning of its own for a large picture.
    plugin = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    try:
        image: Image.Image = plugin(io.BytesIO(data))
    except Exception as error:  # Pillow's parsers raise many kinds.
        raise _damaged(error) from error
    _check_shape(*image.size)
    try:
        # Pillow's exif_transpose also rewrites the other tags, and fails on an odd one.
        if transposition := _TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1)):
            image = image.transpose(Image.Transpose[transposition])
        if image.mode.startswith("I"):  # Converting would clip 16 bits, and not scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except Exception as error:
        raise _damaged(error) from error


def sound(data: bytes, rate: int, check: Callable[[], None]) -> tuple[NDArray[np.float32], int]:
    """Mono samples, and their rate: a plain WAV file's own, or else `rate`."""
    if (found := _plain_wav(data)) is None:
        options = ["-map", "0:a:0", "-t", f"{LONGEST_AUDIO_SECONDS + 1}", "-ac", "1"]
        options += ["-ar", f"{rate}", "-fs", f"{4 * rate * (LONGEST_AUDIO_SECONDS + 1)}"]
        raw = ffmpeg.convert(data, [*options, "-f", "f32le"], MOST_PIXELS, check)
        found = np.nan_to_num(np.frombuffer(raw, "<f4", len(raw) // 4)).clip(-1, 1), rate
    _check_duration(len(found[0]) / found[1])
    return found


def frames(data: bytes, check: Callable[[], None]) -> list["Image"]:
    from PIL import Image

    most = LONGEST_VIDEO_SECONDS * FRAMES_PER_SECOND
    side = LONGEST_FRAME_SIDE
    fit = f"scale='min(iw,{side})':'min(ih,{side})':force_original_aspect_ratio=decrease"
    options = ["-map", "0:v:0", "-vf", f"fps={FRAMES_PER_SECOND}:eof_action=pass,{fit}"]
    options += ["-frames:v", f"{most + 1}", "-pix_fmt", "rgb24", "-c:v", "ppm", "-f", "image2pipe"]
    raw = ffmpeg.convert(data, options, MOST_PIXELS, check)
    at = 0
    images: list[Image.Image] = []
    while header := _FRAME.match(raw, at):
        width, height = int(header[1]), int(header[2])
        _check_shape(width, height)
        at = header.end() + 3 * width * height
        images.append(Image.frombytes("RGB", (width, height), raw[header.end() : at]))
    if not images:
        raise ValueError("has no frames. Check the file")
    if len(images) > most:
        raise ValueError(f"lasts over {LONGEST_VIDEO_SECONDS} s, the limit. Cut it into pieces")
    return images


def _plain_wav(data: bytes) -> tuple[NDArray[np.float32], int] | None:
    """16-bit PCM, which is what microphones give, needs no ffmpeg."""
    with contextlib.suppress(wave.Error, EOFError, RuntimeError), wave.open(io.BytesIO(data)) as f:
        channels = f.getnchannels()
        rate = f.getframerate()
        if f.getsampwidth() == 2 and rate in _RATES:
            # A recorder that streams leaves the length at 0.
            raw = f.readframes(len(data)) or data.partition(b"data\0\0\0\0")[2]
            _check_duration((count := len(raw) // (2 * channels)) / rate)
            samples = np.frombuffer(raw, np.int16, count * channels).reshape(count, channels)
            return samples.mean(1, np.float32) / np.float32(1 << 15), rate
    return None


def _check_duration(seconds: float) -> None:
    if seconds > LONGEST_AUDIO_SECONDS:
        raise ValueError(f"lasts over {LONGEST_AUDIO_SECONDS} s, the limit. Cut it into pieces")
    if seconds < SHORTEST_AUDIO_SECONDS:
        raise ValueError(f"lasts under {SHORTEST_AUDIO_SECONDS} s. Send a longer recording")


def _check_shape(width: int, height: int) -> None:
    size = f"is {width:,} by {height:,} pixels"
    if width * height > MOST_PIXELS:
        raise ValueError(f"{size}, and the limit is {MOST_PIXELS:,} in all. Scale it down")
    if not 0 < max(width, height) <= MOST_ASPECT * min(width, height):
        raise ValueError(f"{size}, and one side may be {MOST_ASPECT} times the other. Crop it")


def _damaged(error: Exception) -> ValueError:
    return ValueError(f"is a damaged image ({error!s:.200}). Check the file")
