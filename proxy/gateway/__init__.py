"""Between HTTP and the engine. Start at gateway.py, which sends a request down one of four paths.

- Guarded: intake.py reads the request and finds its key and its caller, with credentials.py if the
  route has `jwt` or `authorize`. The engine then decides, and sends through forwarder.py.
- Shadowed (shadow.py): the request streams through, and the engine counts what it would have done.
- A `lookup`, in gateway.py: a caller asks what became of its key, and nothing is forwarded.
- Unguarded (passthrough.py): both bodies stream, and the database is never asked.

Any step may raise `Problem`, which errors.py turns into a response in the route's own words.
"""
