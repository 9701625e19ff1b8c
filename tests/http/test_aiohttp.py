"""What the proxy relies on in aiohttp beyond its documented API. Read this before an upgrade."""

import asyncio
import inspect
import math
import random
import re
from pathlib import Path

from aiohttp import StreamReader
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import HttpRequestParser, HttpResponseParser

import proxy
from proxy.admission import Quota
from proxy.http.internals import READ_BUFFER_BYTES, HeadParser, RequestParser
from proxy.http.request_reader import RequestReader
from proxy.http.sockets import Peer, after_empty_line

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"


def new(parser_class, **options):
    loop = asyncio.get_running_loop()
    return parser_class(Peer(loop), loop, READ_BUFFER_BYTES, **options)


def test_one_file_imports_what_aiohttp_does_not_document():
    inner = re.compile(r"^\s*(?:from|import) aiohttp\.(?!web\b|typedefs\b|abc\b)", re.MULTILINE)
    files = Path(proxy.__file__).parent.rglob("*.py")
    assert [file.name for file in files if inner.search(file.read_text())] == ["internals.py"]


def test_the_parsers_are_the_compiled_ones():
    assert HttpRequestParser.__module__ == HttpResponseParser.__module__ == "aiohttp._http_parser"


def test_the_flow_control_that_peer_replaces():
    for name in ("pause_reading", "resume_reading", "pause_writing", "resume_writing"):
        ours, theirs = (inspect.signature(getattr(each, name)) for each in (Peer, BaseProtocol))
        assert list(ours.parameters) == list(theirs.parameters)


async def test_a_full_stream_pauses_its_protocol():
    calls = []

    class Watched(Peer):
        def pause_reading(self):
            calls.append("pause")

        def resume_reading(self, resume_parser=True):
            calls.append("resume")

    stream = Watched(asyncio.get_running_loop()).new_stream()
    assert type(stream) is StreamReader
    stream.feed_data(bytes(2 * READ_BUFFER_BYTES + 1))
    stream.read_nowait()
    assert calls == ["pause", "resume"]


async def test_a_parser_can_be_made_to_stop_after_one_request():
    [(_, body)], _, _ = new(HttpRequestParser, max_msg_queue_size=1).feed_data(GET + GET + b"junk")
    assert body.is_eof()


async def test_a_shared_parser_reads_each_head_as_a_new_one_would():
    chance, shared, source = random.Random(1), HeadParser(100), Peer(asyncio.get_running_loop())
    starts = [b"POST /a HTTP/1.1"] * 6 + [b"GET /b?c HTTP/1.0", b"CONNECT a:1 HTTP/1.1", b"PRI *"]
    usual = [b"Content-Length: 5", b"Authorization: a", b"X-Empty:", b"Connection: keep-alive"]
    odd = [b"Connection: close", b"Connection: upgrade\r\nUpgrade: h2c", b"Content-Length: x"]
    odd += [b"Transfer-Encoding: chunked", b"Transfer-Encoding: gzip", b"Content-Encoding: gzip"]
    odd += [b"No-Colon", b" folded", b"Bare: lf\n", b"Long: " + b"x" * 100, b"Host: again"]
    read = 0
    for number in range(5000):
        lines = [b"Host: %d" % number, *chance.sample(usual * 3 + odd, chance.randrange(3))]
        head = b"\r\n".join([chance.choice(starts), *lines, b"", b""])
        head = head[: after_empty_line(head)]
        if (message := shared.parse(head)) is not None:
            assert repr(message) == repr(RequestParser(source, head, 100).head)
            read += 1
    assert 2000 < read < 4000


async def test_the_length_that_aiohttp_takes_for_none_still_frames_a_body():
    for repeated in (b"", b"User-Agent: a\r\n" * 2):
        reader = RequestReader(Peer(asyncio.get_running_loop()), 1024, Quota(math.inf))
        head = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n" % (2**64 - 1)
        reader.unread = head + repeated + b"\r\n" + GET
        reader.read_head()
        reader.read_body()
        assert (reader.unread, reader.body.read_nowait()) == (b"", GET)


async def test_feed_eof_shows_an_answer_that_has_begun():
    whole = b"HTTP/1.1 204 None\r\n\r\n"
    for data, has_begun in ((whole, False), (whole + b"HTTP/1.1 2", True)):
        parser = new(HttpResponseParser)
        parser.feed_data(data)
        assert bool(parser.feed_eof()) == has_begun
