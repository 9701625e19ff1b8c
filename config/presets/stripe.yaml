# Stripe's conventions, for a backend that is called through Stripe's SDKs.
#
# Checked against Stripe's pages on idempotent requests and on API v2, and its Python SDK. Not
# checked: the service itself, and which 4xx it stores (here, only a decline).
defaults:
  key: header:Idempotency-Key
  required: false
  namespace: [header:Stripe-Account, header:Stripe-Context]
  store_statuses: [2xx, 402, 500]  # on v1, a decline and a 500 are outcomes too
  wait: 10s  # the SDKs give up on 409 in about a second
  errors:
    key_reused: {status: 400, type: idempotency_error}
    outcome_unknown:
      headers: {Stripe-Should-Retry: "false"}
    caller_changed:
      headers: {Stripe-Should-Retry: "false"}

routes:
  - path: /v1/**

  # After a 500, Stripe's v2 finishes the work on a retry. Here it is doubt: if your backend can do
  # the same, give it a route with `on_doubt: retry`.
  - path: /v2/**
    methods: [POST, DELETE]
    store_statuses: [2xx, 402]
    ttl: 30d
