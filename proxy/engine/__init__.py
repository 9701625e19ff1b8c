"""What happens to a guarded request once it has been read and identified. Start at guard.py.

The `Guard` claims the request's key in the store. If the claim wins, an `Attempt` forwards the
request once and records the result. If it loses, the guard acts on the record that holds the key,
as core/decision.py directs: it replays the stored response, waits, asks a probe, or refuses.
shadow.py works out the same decision for a request that is forwarded regardless, and counts it.

capacity.py bounds what the requests in one worker may hold, and inspector.py does the work on
bodies, which must leave the event loop if they are large.

The engine speaks no HTTP. The gateway hands it a `GuardedRequest`, and a `Forwarder` through which
it sends the request and the `Reply`. So the engine can be tested with a list for a backend.
"""
