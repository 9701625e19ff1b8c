# PayPal's conventions: an optional PayPal-Request-Id on a POST.
#
# Checked against PayPal's page on idempotency and its OpenAPI. Not checked: the service itself, and
# its answer to a key with another body (here, 422). PayPal answers a retry with the payment's
# latest state; the proxy replays the first answer.
defaults:
  key: header:PayPal-Request-Id
  required: false
  # Access tokens expire. A retry under a new one gets 409 if its key holds a UUID, and is
  # otherwise a new payment. To replay it, scope by `jwt:` or `auth:` in your own defaults.
  scope: [header:Authorization, header:PayPal-Auth-Assertion]
  unique_keys: uuids
  ttl: 72h
  wait: 0s  # a concurrent duplicate gets 409 at once
  doubt_statuses: [server_errors]
  error_body:
    name: "{code}"
    message: "{detail}"
    details: [{issue: "{code}", description: "{detail}"}]
  errors:
    in_progress: {code: PREVIOUS_REQUEST_IN_PROGRESS}

routes:
  - {path: /v2/checkout/orders/**, max_key_length: 108}  # PayPal: 6 hours, or 72 on request
  - {path: /v2/payments/**, ttl: 45d}
  - {path: /v1/payments/**, ttl: 30d, max_key_length: 1000}
  - path: /v1/**
  - path: /v2/**
  - path: /v3/**
