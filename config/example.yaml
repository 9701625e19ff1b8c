# yaml-language-server: $schema=schema.json
#
# Copy this file, edit it, then:  idempotency-proxy check --config FILE POST /payments
# Every field is in docs/reference.md.

listen: 127.0.0.1:8080

upstream:
  url: http://127.0.0.1:9000     # your backend

# With no database, an embedded Postgres runs, private to this machine.
# Proxies that stand before the same backend must share one.
# database:
#   url: ${DATABASE_URL}

# A token turns on the console and the records API, at 127.0.0.1:8081.
# admin:
#   tokens:
#     oncall: ${ADMIN_TOKEN}

defaults:                        # any of these may also stand on a route
  mode: enforce                  # shadow counts duplicates and changes no answer
  key: header:Idempotency-Key
  scope: header:Authorization    # whose key it is; it must not change between retries
  ttl: 24h                       # how long an answer is replayed

routes:                          # the first match wins; any other keyed write gets defaults
  - name: payments
    path: /payments
    wait: 20s                    # how long a concurrent duplicate waits for the first one's answer

  - name: refunds
    path: /payments/{id}/refunds
