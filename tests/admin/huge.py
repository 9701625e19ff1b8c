"""Malformed bodies of about 8 MiB for /api/decisions."""


def _filled(start, unit, end):
    return start + unit * ((8 * 2**20 - len(start + end)) // len(unit)) + end


def of_many_values():
    return [
        _filled(b'{"reason":"r","decisions":[', b"{},", b"{}]}"),
        _filled(b'{"reason":"r","decisions":[', b'"",', b""),
        _filled(b'{"reason":"\\\\","decisions":[', b"[1],", b"1]}"),
        b"{" + b",".join(b'"%d":1' % n for n in range(700_000)) + b"}",
    ]


def of_long_texts():
    item = b'{"reason":"r","decisions":[{"id":"x","action":'
    return [
        _filled(item + b'"', b"\\\\", b'"}]}'),
        _filled(item + b'"complete","status":200,"body":"', b"a", b'\\u0000"}]}'),
        b"{" + b",".join(b'"%0200d":1' % n for n in range(39_000)) + b"}",
    ]
