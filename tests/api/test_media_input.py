"""The shapes of media parts, where they may come from, and their limits."""

import os
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import numpy as np
import pytest
from PIL import Image

from llamakv import BlockingEngine, InvalidRequestError
from llamakv.prompt.media import sources
from llamakv.server import create_app
from llamakv.worker.media import decoding, reader
from llamakv.worker.media import ffmpeg as converter
from tests.make_media_reference import audio_part, data_url, image_part, text_part, video_part
from tests.media import ask, gap, start, user
from tests.server.serving import listening
from tests.tiny_projectors import encoded, film, picture, pixels, recording, through_ffmpeg

PNG = picture()


def linked(url, kind="image"):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": str(url)}}


def refused(engine, part, error):
    with pytest.raises(InvalidRequestError, match=error):
        ask(engine, part, "What?")


@pytest.fixture(scope="module")
def seeing(pair):
    with BlockingEngine(pair("mrope"), n_threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def hearing(pair):
    with BlockingEngine(pair("audio"), n_threads=1) as engine:
        yield engine


@pytest.fixture
def site(monkeypatch):
    """A web server on loopback. It has `hits`, and its address as `host`."""
    monkeypatch.setenv("no_proxy", "*")
    done = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.hits.append(self.path)
            moves = {"/near": "/photo", "/loop": "/loop", "/far": f"http://localhost:{port}/photo"}
            if self.path == "/silent":
                done.wait(60)
                return
            self.send_response(302 if self.path in moves else 404 if self.path == "/none" else 200)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        port = server.server_port
        server.hits, server.host = [], f"127.0.0.1:{port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        done.set()
        server.shutdown()


def test_every_shape_of_a_part_is_the_same_prompt(seeing, hearing, tmp_path):
    (photo := tmp_path / "photo").write_bytes(PNG)
    (sound := tmp_path / "sound").write_bytes(wav := recording())
    images = [PNG, bytearray(PNG), photo, image_part(PNG)]
    images += [{"type": kind, "image_url": data_url(PNG)} for kind in ("image_url", "input_image")]
    images.append({"type": "image_url", "image_url": {"url": photo, "detail": "auto"}})
    sounds = [wav, sound, audio_part(wav), linked(data_url(wav, "audio/wav"), "audio")]
    for engine, (first, *others) in ((seeing, images), (hearing, sounds)):
        ask(engine, first, "What?")
        for part in others:
            usage = ask(engine, part, text_part("What?")).usage
            assert usage.cached_tokens == usage.prompt_tokens - 1


def test_a_model_refuses_by_name_what_it_cannot_take(engine, seeing, hearing):
    where = r"part at messages\[0\]\['content'\]\[0\] cannot be used: this model takes"
    refused(engine, image_part(PNG), f"image_url {where} only text, .* Pass its mmproj file")
    refused(seeing, audio_part(recording()), f"input_audio {where} images and video, and no audio")
    refused(hearing, video_part(b"x"), f"video_url {where} audio, and no video")
    refused(hearing, PNG, f"bytes {where} audio, and no images")


@pytest.mark.parametrize(
    ("part", "error"),
    [
        ({"type": "file"}, "type 'file'. Use one of: text, image_url"),
        ({"type": ["x"]}, "Use one of"),
        ({"type": "input_image", "file_id": "f"}, "has no url"),
        (linked("data:image/png;base64,@@"), "not valid base64"),
        (linked("data:image/png,abc"), "not valid base64"),
        (linked("ftp://127.0.0.1/a.png"), "ftp: URL, which is not supported"),
        (linked("a\0b"), "media_dirs"),
        (linked("http://[bad"), "could not be fetched|media_hosts"),
        (b"", "no format that llamakv recognizes"),
        (image_part(recording()), "not a PNG"),
        (PNG[:60], "damaged image"),
        (PNG[:12], "damaged image"),
        (picture(0, 402, 2), "200 times the other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_part_is_refused(part, error, seeing):
    refused(seeing, part, error)


def test_the_server_takes_parts_and_reads_no_file_or_url(seeing, site, tmp_path):
    (photo := tmp_path / "photo.png").write_bytes(PNG)
    parts = (image_part(PNG), linked(photo), linked(f"http://{site.host}/photo"))
    with listening(create_app(seeing._inner)) as url, httpx2.Client(base_url=url) as client:
        bodies = ({"model": "tiny", "messages": user(p), "max_tokens": 1} for p in parts)
        inline, file, remote = (client.post("/v1/chat/completions", json=body) for body in bodies)
    assert inline.json()["usage"]["prompt_tokens"] == ask(seeing, PNG).usage.prompt_tokens
    assert (file.status_code, remote.status_code, site.hits) == (400, 400, [])
    assert ("--media-dirs" in file.text, "--media-hosts" in remote.text) == (True, True)


def test_media_are_refused_in_an_assistants_message(seeing):
    with pytest.raises(InvalidRequestError, match="assistant's message"):
        seeing.chat([{"role": "assistant", "content": [PNG]}]).result()


def test_pixels_are_counted_before_any_is_decoded(seeing):
    header = b"IHDR" + struct.pack(">II", 20000, 20000) + PNG[24:29]
    forged = PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]
    refused(seeing, forged, "20,000 by 20,000 pixels, and the limit is 70,000,000")


def test_bytes_items_and_seconds_have_limits(seeing, hearing, monkeypatch, tmp_path):
    refused(hearing, recording(seconds=0.05), "lasts under 0.1 s")
    refused(hearing, recording(seconds=601, rate=4000), "lasts over 600 s")
    with pytest.raises(InvalidRequestError, match="beyond the 256"):
        ask(seeing, *[PNG] * 257)
    monkeypatch.setattr(reader, "MOST_TOTAL_BYTES", len(PNG))
    with pytest.raises(InvalidRequestError, match="brings the media to over"):
        ask(seeing, PNG, PNG)
    monkeypatch.setattr(sources, "MOST_BYTES", 99)
    (photo := tmp_path / "photo").write_bytes(PNG)
    for part in (PNG, photo, image_part(PNG)):
        refused(seeing, part, "has over 99 bytes")


def test_damaged_files_are_answered_or_refused(seeing, hearing):
    random, image, outcomes = np.random.default_rng(0), pixels(0, 24, 16), set()
    files = [(seeing, encoded(image, form)) for form in ("PNG", "JPEG", "WEBP", "GIF", "BMP")]
    for engine, data in [*files * 8, *[(hearing, recording(seconds=0.2))] * 4]:
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[random.integers(4, 44, 2)] = random.integers(0, 256, 2)
        try:
            outcomes.add(ask(engine, damaged.tobytes(), "?", max_tokens=1).finish_reason)
        except InvalidRequestError:
            outcomes.add("refused")
    assert {"length", "refused"} <= outcomes


def test_pictures_are_turned_upright_and_put_on_white():
    image, exif = pixels(0, 10, 5), Image.Exif()
    exif[0x0112] = 6
    upright = decoding.picture(encoded(image, exif=exif))
    assert upright.tobytes() == image.rotate(-90, expand=True).tobytes()
    assert decoding.picture(encoded(Image.new("RGBA", (2, 2)))).getpixel((0, 0)) == (255, 255, 255)
    deep = Image.fromarray(np.full((2, 2), 0x8000, np.uint16))
    assert decoding.picture(encoded(deep)).getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.usefixtures("ffmpeg")
def test_other_rates_and_formats_sound_alike(hearing):
    wav = recording(1)
    expected = ask(hearing, wav, "Who?")
    assert gap(expected, ask(hearing, through_ffmpeg(wav, "-f", "flac"), "Who?")) < 0.02
    assert gap(expected, ask(hearing, recording(1, channels=2), "Who?")) < 0.02
    assert ask(hearing, recording(1, rate=44100), "Who?").usage.prompt_tokens > 750
    samples, rate = decoding.sound(through_ffmpeg(wav, "-f", "mp3"), 8000, lambda: None)
    assert len(samples) / rate == pytest.approx(1, abs=0.2)


@pytest.mark.usefixtures("ffmpeg")
def test_video_is_sampled_bounded_and_reads_no_other_file(seeing, monkeypatch, tmp_path):
    assert len(decoding.frames(film(0, 30, 10), lambda: None)) == 6
    refused(seeing, film(0, 13, 0.1), "lasts over 120 s")
    refused(seeing, video_part(PNG[:20]), "is damaged")
    (secret := tmp_path / "secret.mkv").write_bytes(film())
    refused(seeing, video_part(f"ffconcat version 1.0\nfile {secret}\n".encode()), "is damaged")
    monkeypatch.setattr(converter, "SECONDS", 0)
    refused(seeing, film(7), "takes over 0 s to decode")


def test_without_ffmpeg_video_is_not_offered_and_the_error_says_why(pair, open_engine, monkeypatch):
    monkeypatch.setenv("PATH", "")
    engine = open_engine(pair())
    assert engine.media == ("image",)
    refused(engine, video_part(b"film"), "needs ffmpeg")


def test_a_string_names_a_file_only_inside_media_dirs(seeing, pair, open_engine, tmp_path):
    (allowed := tmp_path / "open").mkdir()
    (inside := allowed / "a b.png").write_bytes(PNG)
    (outside := tmp_path / "open.png").write_bytes(PNG)
    (allowed / "link").symlink_to(outside)
    os.mkfifo(allowed / "pipe")
    engine = open_engine(pair(), media_dirs=[allowed])
    for name in (inside, inside.as_uri(), inside.name):
        refused(seeing, linked(name), "none of the engine's media_dirs")
        assert ask(engine, linked(name), "What?").token_ids
    for name in (outside, allowed / "link", "../open.png", f"file://{allowed}/%2e%2e/open.png"):
        refused(engine, linked(name), "none of the engine's media_dirs")
    refused(engine, linked(allowed / "pipe"), "not a regular file")
    refused(engine, linked(allowed / "none"), "No such file")
    refused(engine, {"type": "input_audio", "input_audio": {"data": str(inside)}}, "no audio")


def test_a_url_is_fetched_only_from_media_hosts(seeing, site, pair, open_engine, monkeypatch):
    def at(path):
        return linked(f"http://{site.host}/{path}")

    refused(seeing, at("photo"), f"names the host '{site.host}', which is not among")
    refused(open_engine(pair(), media_hosts=["127.0.0.1"]), at("photo"), "media_hosts")
    engine = open_engine(pair(), media_hosts=[site.host])
    refused(engine, linked(f"http://{site.host}@localhost:{site.server_port}/"), "'localhost:")
    assert site.hits == []
    refused(engine, at("far"), "redirects to the host 'localhost:")
    assert site.hits == ["/far"]
    assert gap(ask(engine, at("near"), "What?"), ask(engine, PNG, "What?")) < 0.02
    refused(engine, at("loop"), "redirects over 5 times")
    refused(engine, at("none"), "HTTP 404")
    (waiting := start(engine, at("silent"))).cancel()
    assert waiting.result().finish_reason == "cancelled"
    monkeypatch.setattr(sources, "MOST_BYTES", 99)
    refused(engine, at("photo"), "has over 99 bytes")
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.05)
    refused(engine, at("silent"), "did not arrive within|Timeout")


@pytest.mark.parametrize(
    "options",
    [
        {"media_hosts": ["https://example.com"]},
        {"media_hosts": ["*"]},
        {"media_dirs": "photos"},
        {"media_dirs": [""]},
        {"projector": True},
    ],
    ids=str,
)
def test_bad_media_options_are_refused(options):
    with pytest.raises(InvalidRequestError, match=next(iter(options))):
        BlockingEngine("model.gguf", **options)
