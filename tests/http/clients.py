"""Real clients. Each takes calls, and returns (status, headers, body) for each as it saw them."""

import json
import subprocess
from typing import NamedTuple

import httpx
import requests

from tests.rig import PATIENCE


class Call(NamedTuple):
    method: str
    url: str
    headers: dict
    body: str | None
    is_chunked: bool

    @property
    def content(self):
        data = self.body and self.body.encode()
        return iter([data]) if self.is_chunked else data


def with_requests(calls):
    with requests.Session() as session:
        session.trust_env = False
        for call in calls:
            session.cookies.clear()
            reply = session.request(
                call.method, call.url, None, call.content, call.headers, allow_redirects=False
            )
            yield reply.status_code, list(reply.raw.headers.items()), reply.text


def with_httpx(calls):
    with httpx.Client(trust_env=False, timeout=PATIENCE) as client:
        for call in calls:
            client.cookies.clear()
            reply = client.request(
                call.method, call.url, content=call.content, headers=call.headers
            )
            yield reply.status_code, reply.headers.multi_items(), reply.text


def with_curl(calls):
    for call in calls:
        command = ["curl", "-qsS", "--noproxy", "*", "--compressed", "--include", call.url]
        command += ["--head"] if call.method == "HEAD" else ["--request", call.method]
        command += [f"-H{name}: {value}" for name, value in call.headers.items()]
        command += ["--data-binary", "@-"] * (call.body is not None)
        command += ["-HTransfer-Encoding: chunked"] * call.is_chunked
        output = _run(command, call.body).removeprefix("HTTP/1.1 100 Continue\n\n")
        head, _, body = output.partition("\n\n")
        line, *fields = head.split("\n")
        yield int(line.split()[1]), [field.split(": ", 1) for field in fields], body


_FETCH = """
const calls = JSON.parse(require("fs").readFileSync(0, "utf8"));
(async () => {
  for (const [method, url, headers, text, isChunked] of calls) {
    const body = isChunked ? new Blob([text]).stream() : text;
    const reply = await fetch(url, { method, headers, body, duplex: "half", redirect: "manual" });
    console.log(JSON.stringify([reply.status, [...reply.headers], await reply.text()]));
  }
})();
"""


def with_fetch(calls):
    return map(json.loads, _run(["node", "-e", _FETCH], json.dumps(calls)).splitlines())


def _run(command, text):
    options = {"text": True, "check": True, "timeout": 2 * PATIENCE}
    return subprocess.run(command, input=text or "", stdout=subprocess.PIPE, **options).stdout


ALL = (with_curl, with_requests, with_httpx, with_fetch)
