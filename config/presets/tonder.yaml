# Tonder: two APIs, each with a key header of its own.
#
# Checked against the source of Tonder's web SDK: /api/v1/process/, and that it sends X-Request-Id
# only if the shop gives a key. Not checked, since no copy of its documents was at hand: the
# statuses, how long a key lasts, and the checkout route.
defaults:
  required: false
  doubt_statuses: [server_errors]  # Tonder promises that a retry after one is safe

routes:
  # Any 2xx replays as it is, even if its body says Pending or Failed.
  # Gateways often rewrite X-Request-Id: make sure that the caller's own reaches the proxy.
  - path: /api/v1/process/
    key: header:X-Request-Id

  # Catches a double click, no more. A checkout session moves no money, so doubt may expire.
  - path: /checkout/v1/sessions
    key: header:x-idempotency-key
    ttl: 5s
    on_doubt: expire
