"""Reading a guarded request's body into memory, within the limits."""

import asyncio

from aiohttp import EMPTY_PAYLOAD

from proxy.config.settings import Limits
from proxy.core.bodies import Body
from proxy.core.errors import Problem
from proxy.engine.tickets import Ticket
from proxy.http.caller import Caller
from proxy.http.request_reader import BROKEN
from proxy.http.server_connection import BodyBroken

_MAX_PIECES = 1024  # tiny pieces cost more than their bytes


async def read_body(caller: Caller, ticket: Ticket, limits: Limits) -> Body:
    """After a Problem, what was read is still in `caller.received`."""
    if caller.body is not EMPTY_PAYLOAD:
        await _read_stream(caller, ticket, limits)
    else:
        ticket.take_bytes(len(caller.received[0]))

    # Slow senders hold only the bytes that they have sent, and none of these places.
    ticket.take_place()
    encoding = ",".join(caller.headers.getall("Content-Encoding", ()))
    return Body(caller.received[0], caller.headers.get("Content-Type", ""), encoding)


def too_large(limits: Limits) -> Problem:
    return Problem("body_too_large", f"The request body is over {limits.request_body} bytes.")


async def _read_stream(caller: Caller, ticket: Ticket, limits: Limits) -> None:
    pieces = caller.received
    caller.invite_body()
    size = joined = 0
    try:
        async with asyncio.timeout(limits.read_timeout):
            while data := await caller.body.readany():
                pieces.append(data)
                size += len(data)
                if size > limits.request_body:
                    raise too_large(limits)
                ticket.take_bytes(len(data))
                if len(pieces) - joined == _MAX_PIECES:
                    pieces[joined:] = [b"".join(pieces[joined:])]
                    joined += 1
    except TimeoutError:
        raise Problem("request_timeout") from None
    except BodyBroken:
        raise Problem("request_invalid", BROKEN) from None
    pieces[:] = [b"".join(pieces)]
