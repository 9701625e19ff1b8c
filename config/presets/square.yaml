# Square's conventions: the key is a member of the JSON body.
#
# Checked against Square's page on idempotency and its OpenAPI, and the errors' categories and codes
# against the lists that its Python SDK generates from that. Not checked: the service itself, how
# long a key lasts (here, 24 hours), the errors' statuses, and whether a key may be used again at
# another endpoint. Here it may not; `namespace: path:**` in your own defaults allows it.
defaults:
  methods: [POST, PUT]
  key: body:idempotency_key
  required: false
  scope: header:Authorization
  unique_keys: uuids
  doubt_statuses: [server_errors]
  error_body:
    errors: [{category: "{type}", code: "{code}", detail: "{detail}"}]
  errors:
    request_invalid: {type: INVALID_REQUEST_ERROR, code: BAD_REQUEST}
    body_too_large: {type: INVALID_REQUEST_ERROR, code: REQUEST_ENTITY_TOO_LARGE}
    request_timeout: {type: INVALID_REQUEST_ERROR, code: REQUEST_TIMEOUT}
    key_missing: {type: INVALID_REQUEST_ERROR, code: MISSING_REQUIRED_PARAMETER}
    key_invalid: {type: INVALID_REQUEST_ERROR, code: INVALID_VALUE}
    key_reused: {status: 400, type: INVALID_REQUEST_ERROR, code: IDEMPOTENCY_KEY_REUSED}
    key_unknown: {type: INVALID_REQUEST_ERROR, code: NOT_FOUND}
    scope_missing: {type: AUTHENTICATION_ERROR, code: UNAUTHORIZED}
    token_invalid: {type: AUTHENTICATION_ERROR, code: UNAUTHORIZED}
    in_progress: {type: INVALID_REQUEST_ERROR, code: CONFLICT}
    outcome_unknown: {type: INVALID_REQUEST_ERROR, code: CONFLICT}
    caller_changed: {type: INVALID_REQUEST_ERROR, code: CONFLICT}
    response_unavailable: {type: INVALID_REQUEST_ERROR, code: GONE}
    overloaded: {type: API_ERROR, code: SERVICE_UNAVAILABLE}
    authorizer_unavailable: {type: API_ERROR, code: SERVICE_UNAVAILABLE}
    database_unavailable: {type: API_ERROR, code: SERVICE_UNAVAILABLE}
    upstream_unreachable: {type: API_ERROR, code: BAD_GATEWAY}
    upstream_failed: {type: API_ERROR, code: BAD_GATEWAY}
    upstream_timeout: {type: API_ERROR, code: GATEWAY_TIMEOUT}

routes:
  # Its idempotency_key is that of the payment to cancel, and must reach the backend.
  - {path: /v2/payments/cancel, mode: off}

  # Uploads, whose key is inside a part of the form.
  - {path: /v2/catalog/images/**, mode: off}
  - {path: "/v2/disputes/{id}/evidence-files", mode: off}
  - {path: "/v2/invoices/{id}/attachments", mode: off}

  - {path: /v2/payments, required: true, max_key_length: 45}
  - {path: /v2/refunds, required: true}
  - path: /v2/**
