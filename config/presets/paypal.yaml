# PayPal's conventions: an optional PayPal-Request-Id on a POST.
#
# Checked against PayPal's page on idempotency, and the errors' names against the OpenAPI file of
# Payments v2. Not checked: the service itself, and its answer to a key with another body (here,
# 422). PayPal answers a retry with the payment's latest state; the proxy replays the first answer.
defaults:
  key: header:PayPal-Request-Id
  required: false
  # Access tokens expire. A retry under a new one gets 409, and is not forwarded. To replay it,
  # scope by `jwt:` or `auth:` in your own defaults.
  scope: [header:Authorization, header:PayPal-Auth-Assertion]
  unique_keys: uuids
  ttl: 72h
  wait: 0s  # a concurrent duplicate gets 409 at once
  doubt_statuses: [server_errors]
  error_body:
    name: "{type}"
    message: "{detail}"
    details: [{issue: "{code}", description: "{detail}"}]
  errors:
    request_invalid: {type: INVALID_REQUEST}
    body_too_large: {type: INVALID_REQUEST}
    request_timeout: {type: INVALID_REQUEST}
    key_missing: {type: INVALID_REQUEST}
    key_invalid: {type: INVALID_REQUEST}
    key_reused: {type: UNPROCESSABLE_ENTITY}
    key_unknown: {type: RESOURCE_NOT_FOUND}
    scope_missing: {type: AUTHENTICATION_FAILURE}
    token_invalid: {type: AUTHENTICATION_FAILURE}
    in_progress: {type: RESOURCE_CONFLICT, code: PREVIOUS_REQUEST_IN_PROGRESS}
    outcome_unknown: {type: RESOURCE_CONFLICT}
    caller_changed: {type: RESOURCE_CONFLICT}
    response_unavailable: {type: RESOURCE_CONFLICT}
    overloaded: {type: SERVICE_UNAVAILABLE}
    authorizer_unavailable: {type: SERVICE_UNAVAILABLE}
    database_unavailable: {type: SERVICE_UNAVAILABLE}
    upstream_unreachable: {type: INTERNAL_SERVER_ERROR}
    upstream_failed: {type: INTERNAL_SERVER_ERROR}
    upstream_timeout: {type: INTERNAL_SERVER_ERROR}

routes:
  - {path: /v2/checkout/orders/**, max_key_length: 108}  # PayPal: 6 hours, or 72 on request
  - {path: /v2/payments/**, ttl: 45d}
  - {path: /v1/payments/**, ttl: 30d, max_key_length: 1000}
  - path: /v1/**
  - path: /v2/**
  - path: /v3/**
