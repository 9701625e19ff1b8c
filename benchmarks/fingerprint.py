"""What a body's canonical fingerprint costs, by size and shape: python -m benchmarks.fingerprint

Each figure comes from a new process. Memory is what the work adds to its peak. Linux only.
"""

import gzip
import itertools
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import report
from proxy.bodies import canonical_xml
from proxy.bodies.fingerprint import examine
from proxy.bodies.pool import INLINE_BYTES, timed
from proxy.core.records import RecordPolicy
from proxy.messages import Body
from tests.http.support import MIB, memory

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=b"
XML = "text/xml"
SIZES = {
    f"{INLINE_BYTES // 1024} KiB": INLINE_BYTES,
    "100 KB": 100_000,
    "1 MiB": MIB,
    "10 MiB": 10 * MIB,
}

WIDE = "😀".encode()  # one such character makes Python keep four bytes for each
ITEM = b'{"sku":"item-%d","name":"A thing to buy","quantity":2,"price":19.99,"taxed":true},'
LINE = b'<line sku="item-%d"><name>A thing to buy</name><price>19.99</price></line>'
PART = b'--b\r\nContent-Disposition: form-data; name="file%d"\r\n\r\n'


def repeated(size, start, piece, end):
    """`piece` as often as fits, numbered if it has a place for that."""
    content = bytearray(start)
    for number in itertools.count():
        more = piece % number if b"%" in piece else piece
        if len(content) + len(more) + len(end) > size:
            break
        content += more
    return bytes(content + end)


def parts(size):
    return repeated(size, b"", PART + b"x" * (size // 1000) + b"\r\n", b"--b--")


def long_headers(size):
    part = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n' % (b";" * 1000)
    return repeated(size, b"", part + b"x" * max(size // 1000 - 1000, 0) + b"\r\n", b"--b--")


def names(size):
    spellings = itertools.product(b"%" + bytes(range(64, 256)), repeat=3)
    return b"&".join(map(bytes, itertools.islice(spellings, size // 4)))


def xml(size, *pieces):
    """Larger XML is only hashed, so the largest that is parsed stands in for it."""
    return repeated(min(size, canonical_xml.MAX_BYTES), *pieces)


SHAPES = {
    "JSON, order lines": (JSON, lambda size: repeated(size, b"[", ITEM, b"0]")),
    "JSON, one string": (JSON, lambda size: b'"%b"' % (b"x" * (size - 2))),
    "JSON, different numbers": (JSON, lambda size: repeated(size, b"[", b"%de1,", b"0]")),
    "JSON, one wide object": (JSON, lambda size: repeated(size, b"{", b'"%x":0,', b'"":0}')),
    "JSON, empty objects": (JSON, lambda size: repeated(size, b"[", b"{},", b"0]")),
    "JSON, lists 99 deep": (
        JSON,
        lambda size: repeated(size, b"[", b"[" * 99 + b"]" * 99 + b",", b"0]"),
    ),
    "JSON, lists and odd text": (
        JSON,
        lambda size: repeated(size, b"[", b"[" * 99 + b'"]"' + b"]" * 99 + b",", b"0]"),
    ),
    "JSON, one text to escape": (JSON, lambda size: b'["%b%b"]' % (WIDE, b"\x7f" * (size - 8))),
    "JSON, too deep": (JSON, lambda size: b"[" * size),
    "Form, ordinary fields": (FORM, lambda size: repeated(size, b"", b"i[%d]=a+b%%21&", b"")),
    "Form, one-byte fields": (FORM, lambda size: b"%&" * (size // 2)),
    "Form, different names": (FORM, names),
    "Form, one value to unescape": (FORM, lambda size: b"a=" + WIDE + b"%\xff" * (size // 2 - 3)),
    "Multipart, many parts": (MULTIPART, parts),
    "Multipart, long headers": (MULTIPART, long_headers),
    "XML, order lines": (XML, lambda size: xml(size, b"<a>", LINE, b"</a>")),
    "XML, empty elements": (XML, lambda size: xml(size, b"<a>", b"<b/>", b"</a>")),
    "XML, attributes": (XML, lambda size: xml(size, b"<a", b' b%x=""', b"/>")),
    "JSON in gzip, order lines": (
        JSON,
        lambda size: gzip.compress(repeated(size, b"[", ITEM, b"0]")),
    ),
    "Other bytes": ("application/octet-stream", os.urandom),
}


def measure(shape, size):
    content_type, make = SHAPES[shape]
    body = Body(make(size), content_type, "gzip" if "gzip" in shape else "")
    this = multiprocessing.current_process()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = memory(this), time.process_time()
    timed(examine, body, RecordPolicy("canonical", (), 1, 1, "hold"))
    return (time.process_time() - started) * 1000, (memory(this) - before) / MIB


def cell(shape, size):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        time_ms, memory_mib = pool.submit(measure, shape, size).result()
    return f"{time_ms:,.{int(time_ms < 100)}f} ms" + (
        f", {memory_mib:.0f} MiB" if size > MIB else ""
    )


if __name__ == "__main__":
    report.table(
        [
            {"body": shape} | {name: cell(shape, size) for name, size in SIZES.items()}
            for shape in SHAPES
        ]
    )
