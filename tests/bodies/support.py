from hypothesis import HealthCheck, settings

from proxy.bodies.fingerprint import examine
from proxy.core.records import RecordPolicy
from proxy.messages import Body

JSON, FORM = "application/json", "application/x-www-form-urlencoded"

seeded = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def terms(compare="canonical", ignore=()):
    return RecordPolicy(compare, tuple(ignore), 60.0, 60.0, "hold")


def digest(content, content_type=JSON, encoding="", **rule):
    content = content if isinstance(content, bytes) else content.encode()
    return examine(Body(content, content_type, encoding), terms(**rule)).digest


def multipart(boundary, *fields):
    """A body and its Content-Type."""
    head = b'--%b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n'
    parts = [head % (boundary, name) + value + b"\r\n" for name, value in fields]
    content = b"".join(parts) + b"--%b--\r\n" % boundary
    return content, f"multipart/form-data; boundary={boundary.decode()}"
