"""However odd the backend's answer, its caller gets it, it is recorded, and nobody else sees it."""

import gzip

from tests import rig
from tests.http.support import GUARDED, PATHS, UNGUARDED, in_pieces, new_key, post, reply_to

LINE = b"HTTP/1.1 201 Created\r\n"
PAID = b"Content-Length: 4\r\n\r\npaid"
CHUNKS = b"\r\n\r\n2\r\npa\r\n2;x=y\r\nid\r\n0\r\n"
CHUNKED = LINE + b"Transfer-Encoding: chunked" + CHUNKS
SECOND = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nsecret"
MANY = [(b"X-%d" % number, b"v") for number in range(20_000)]
INTERIM = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: </a>\r\n\r\n"

# Each is a 201 whose body is "paid", with these headers.
ODD = {
    "interim": (INTERIM + LINE + PAID, []),
    "interim with a length": (b"HTTP/1.1 199 X\r\nContent-Length: 9\r\n\r\n" + LINE + PAID, []),
    "no reason": (b"HTTP/1.1 201\r\n" + PAID, []),
    "odd reason": (b"HTTP/1.1  201 Cr\xe9\r\xe9\r\n" + PAID, []),
    "empty lines first": (b"\r\n\r\n" + LINE + PAID, []),
    "bare LF": (b"HTTP/1.1 201 OK\nA: 1\nContent-Length: 4\n\npaid", [(b"A", b"1")]),
    "folded": (LINE + b"A: 1\r\n 2\r\n\t3\r\n" + PAID, [(b"A", b"1 2 3")]),
    "bare CR and NUL": (LINE + b"A: 1\rB: 2\x003\r\n" + PAID, [(b"A", b"1 B: 2 3")]),
    "not UTF-8": (LINE + b"A: \xf1\xff\r\na:\r\n" + PAID, [(b"A", b"\xf1\xff"), (b"a", b"")]),
    "stray lines": (LINE + b"Warning in x.php\r\nA B: 1\r\n: 2\r\n\xe9: 3\r\n" + PAID, []),
    "space before colon": (LINE + b"A : 1\r\nContent-Length : 4\r\n\r\npaid", [(b"A", b"1")]),
    "repeated length": (LINE + b"Content-Length: 4, 4\r\n" + PAID, []),
    "padded length": (LINE + b"Content-Length: " + b"0" * 5000 + b"4\r\n\r\npaid", []),
    "identity coding": (LINE + b"Transfer-Encoding: identity\r\n" + PAID, []),
    "hop-by-hop": (LINE + b"Connection: A, content-length\r\nA: 1\r\nUpgrade: h2\r\n" + PAID, []),
    "huge header": (LINE + b"A: " + b"x" * 1_000_000 + b"\r\n" + PAID, [(b"A", b"x" * 1_000_000)]),
    "many headers": (LINE + b"".join(b"%b: %b\r\n" % field for field in MANY) + PAID, MANY),
    "until close": (LINE + b"\r\npaid", []),
    "HTTP/1.0": (b"HTTP/1.0 201 Created\r\n\r\npaid", []),
    "trailers": (CHUNKED + b"Digest: x\r\nContent-Type: y\r\n\r\n", []),
    "chunked, oddly spelt": (LINE + b"transfer-encoding : Chunked\t" + CHUNKS + b"\r\n", []),
    "chunked with a length": (CHUNKED.replace(LINE, LINE + b"Content-Length: 2\r\n") + b"\r\n", []),
    "rubbish after": (LINE + PAID + b"\0rubbish", []),
    "rubbish after bare LF": (b"HTTP/1.1 201 OK\nContent-Length: 4\n\npaidrubbish", []),
    "rubbish after chunks": (CHUNKED + b"\r\nrubbish", []),
}

UNREADABLE = {
    "nothing": b"",
    "not HTTP": b"SSH-2.0-OpenSSH\r\n",
    "half a head": LINE + b"Content-Le",
    "only interim": INTERIM,
    "unasked upgrade": b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n",
    "two lengths": LINE + b"Content-Length: 2\r\n" + PAID,
    "negative length": LINE + b"Content-Length: -4\r\n\r\npaid",
    "other coding": LINE + b"Transfer-Encoding: gzip, chunked" + CHUNKS + b"\r\n",
    "short body": LINE + PAID[:-1],
    "no last chunk": CHUNKED[:-3],
    "endless head": LINE + b"A: b\r\n" * 400_000 + PAID,
}


def unframed(reply):
    """Its headers but for the one that frames it. There must be no second."""
    framing = reply.all("Content-Length") + reply.all("Transfer-Encoding")
    assert len(framing) == 1
    ours = (b"Content-Length", b"Transfer-Encoding", b"Idempotent-Replayed", b"Age")
    return [field for field in reply.headers if field[0] not in ours]


async def test_odd_answers_are_delivered_and_replayed(start, backend):
    proxy = await start(upstream={"keepalive": "0s"})  # since this backend closes unannounced
    async with rig.Connection(proxy.port) as connection:  # one slip in framing would spoil the rest
        for name, (data, headers) in ODD.items():
            bytewise = in_pieces(*(data[at : at + 1] for at in range(len(data))), close=True)
            slowly = [bytewise] if name in ("bare LF", "trailers") else []
            for behaviour in (rig.raw(data), *slowly):
                backend.script(behaviour, behaviour)
                guarded = post(GUARDED)
                for request, replayed in (
                    (guarded, False),
                    (guarded, True),
                    (post(UNGUARDED), False),
                ):
                    connection.writer.write(request)
                    reply = await connection.reply()
                    assert (reply.status, reply.body, reply.replayed) == (201, b"paid", replayed), (
                        name
                    )
                    assert unframed(reply) == headers, name
                    assert b"\r" not in reply.head.replace(b"\r\n", b""), name


async def test_an_unreadable_answer_keeps_the_key_taken(proxy, backend):
    cases = {name: rig.raw(data) for name, data in UNREADABLE.items()}
    cases["reset"] = rig.reset
    # The end of a chunk wakes the reader, and the fault follows before it has run.
    cases["bad chunk"] = in_pieces(CHUNKED[:-5], b"\r\nzz\r\n")
    for name, behaviour in cases.items():
        backend.script(behaviour)
        key = new_key()
        assert (await proxy.pay(key, timeout=20)).code == "upstream_failed", name
        assert (await proxy.pay(key)).code == "outcome_unknown", name
        assert len(backend.received(key)) == 1, name


async def test_surplus_bytes_never_reach_the_next_caller(start, backend):
    proxy = await start(upstream={"keepalive": "1m"})
    announced = b"Content-Length: %d\r\n\r\n" % len(SECOND)
    # What the backend sends now, and what it sends if the connection is used again.
    cases = {
        "a second answer": ("POST", LINE + PAID + SECOND, b""),
        "a second answer after chunks": ("POST", CHUNKED + b"\r\n" + SECOND, b""),
        "the start of one": ("POST", LINE + PAID + b"HTTP/1.1 200 OK\r\nA: ", SECOND),
        "the start of one after chunks": ("POST", CHUNKED + b"\r\nHTTP/1.1 200 OK\r\nA: ", SECOND),
        "204 with a late body": ("POST", b"HTTP/1.1 204 X\r\n" + announced, SECOND),
        "304 with a late body": ("POST", b"HTTP/1.1 304 X\r\n" + announced, SECOND),
        "HEAD with a late body": ("HEAD", b"HTTP/1.1 200 X\r\n" + announced, SECOND),
    }
    for name, (method, now, later) in cases.items():
        for path in PATHS:

            async def behaviour(exchange, now=now, later=later):
                exchange.writer.write(now)
                await exchange.reader.readuntil(b"\r\n\r\n")
                exchange.writer.write(later)

            backend.script(behaviour)
            first = await proxy.request(method, path, {"Idempotency-Key": new_key()})
            assert first.status < 400 and b"secret" not in first.body, name
            following = await proxy.pay(new_key(), caller="another", timeout=20)
            assert following.body.startswith(b'{"id": "pay_'), name

    opened = backend.connections
    backend.script(rig.raw(CHUNKED + b"\r\n", close=False), rig.answer(204), rig.charge)
    assert [(await proxy.pay(new_key())).status for _ in range(3)] == [201, 204, 201]
    assert backend.connections == opened  # whereas a sound connection is used again


async def test_bodiless_and_ordinary_answers(start, backend):
    proxy = await start(defaults={"store_statuses": ["2xx", 304]})
    async with rig.Connection(proxy.port) as connection:
        for status, framing, first_length in (
            (204, b"Content-Length: 4\r\n\r\nbody", []),
            (204, b"Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n", []),
            (304, b"Content-Length: 4\r\n\r\n", ["4"]),
        ):
            backend.default = rig.raw(b"HTTP/1.1 %d X\r\nETag: e\r\n%b" % (status, framing))
            guarded = post(GUARDED)
            for request in (guarded, guarded, post(UNGUARDED)):
                connection.writer.write(request)
                reply = await connection.reply()
                assert (reply.first_line[:12], reply.header("ETag")) == (f"HTTP/1.1 {status}", "e")
                assert reply.all("Content-Length") == ([] if reply.replayed else first_length)
                assert reply.all("Transfer-Encoding") == []
        assert len(backend.ledger) == 6

        backend.default = rig.raw(b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n")
        for _ in range(2):
            connection.send("HEAD", "/file")
            assert (await connection.reply(head_only=True)).all("Content-Length") == ["999"]

    body = gzip.compress(b"moved")
    fields = [("Set-Cookie", "a=1"), ("set-cookie", "b=2"), ("Content-Encoding", "gzip")]
    backend.default = rig.answer(307, body, [*fields, ("Location", backend.url)])
    for path in PATHS:
        backend.ledger.clear()
        reply = await reply_to(proxy, post(path))
        assert (reply.first_line, reply.body) == ("HTTP/1.1 307 Scripted", body)
        assert unframed(reply) == [
            (name.encode(), value.encode()) for name, value in [*fields, ("Location", backend.url)]
        ]
        assert [seen.header("Cookie") for seen in backend.ledger] == [None]
