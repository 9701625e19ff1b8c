# Adyen's conventions: an optional key on any POST.
#
# Checked against Adyen's page on API idempotency and its Python library. Copies of that page give
# 7 to 14 days, or 31 in older ones. Codes 703 and 704 are from others' quotations of it. Not
# checked: the service itself, and its answer to a key with another body (here, 422).
defaults:
  key: header:Idempotency-Key
  required: false
  max_key_length: 64
  # Adyen's keys belong to a company, whichever of its credentials is used. If your backend serves
  # one company, put `unique_keys: always` in your own defaults.
  scope: [header:X-API-Key, header:Authorization]
  unique_keys: uuids
  ttl: 14d
  wait: 0s  # a concurrent duplicate gets 409 at once
  doubt_statuses: [server_errors]
  outcomes:
    - {status: 503, body: {errorCode: "703"}, then: free}  # the key could not be checked
  error_body: {errorCode: "{code}", message: "{detail}", errorType: validation}
  errors:
    # The header tells a caller to retry with the same key.
    in_progress: {code: "704", headers: &transient {transient-error: "true"}}
    outcome_unknown: {code: "704", headers: *transient}
    database_unavailable: {code: "703", headers: *transient}
    overloaded: {headers: *transient}
    upstream_unreachable: {headers: *transient}
    upstream_failed: {headers: *transient}
    upstream_timeout: {headers: *transient}

routes:
  - path: /**  # each of Adyen's APIs has its own prefix and version
