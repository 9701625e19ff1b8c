"""HTTP/1.1 in both directions. This package knows nothing of keys, rules or records.

A proxy must forward bytes as they were sent, and must know whether a request was written or not.
aiohttp's server and client offer neither, so this package has its own connections and uses only
aiohttp's parsers and streams (internals.py). Connections on both sides are a `Peer` (sockets.py).

On the callers' side, a `Server` accepts connections up to a limit. Each is a `ServerConnection`,
whose `RequestReader` splits the bytes into requests. The server wraps each request in an
`IncomingRequest` and passes it to a handler, which responds through the same object. A connection
serves one request at a time.

On the backend's side, a `Client` is a pool of `ClientConnection`s to one server. `Client.send`
writes a request exactly once and returns an `Exchange`, which holds the connection until the
response has been read. `OutboundClient` builds on it for the proxy's own requests, such as probes.
"""
