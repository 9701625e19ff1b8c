# Therius: a UUID v4 key on every call that moves money.
#
# Checked against the source of Therius's WooCommerce and Shopware plugins: the /v1 prefix, the
# refund with no {id}, and their keys. Not checked, since no copy of its documents or OpenAPI was
# at hand: the other routes, that a resume needs no key, the format, the 24 hours, the statuses
# and the shape of errors.
defaults:
  key: header:Idempotency-Key
  required: true
  # As documented. But both plugins send a purchase with a key that is no UUID
  # (wc_purchase_ORDER_HASH), which gets 400. For them, put `format: any` in your own defaults.
  format: uuid4
  ttl: 24h
  wait: 0s  # a concurrent duplicate gets 409 at once
  # As documented, only a 2xx is stored. Therius also documents that any 5xx frees the key, but a
  # gateway's 5xx may follow a charge. So only an error in Therius's own shape frees it here.
  store_statuses: [2xx]
  store_reported_work: false
  doubt_statuses: [5xx, server_errors]
  outcomes:
    # The Tyk gateway sends this, in the same shape, when the backend's connection breaks.
    - {status: 500, body: {error: There was a problem proxying the request}, then: doubt}
    - status: [500, 503]
      body:
        error: <text>
        # Fastify, NestJS, Spring and Rails also send a text `error`, with some of these.
        statusCode: null
        status: null
        timestamp: null
        path: null
        stack: null
        trace: null
      then: free
  error_body: {error: "{detail}"}  # the plugins take any other shape for a decline

routes:
  - path: /payment/purchase
  - path: /payment/authorization
  - path: /payment/{id}/capture
  - path: /payment/{id}/refund
  - path: /payment/{id}/cancel
  - path: /payment/{id}/cancel_or_refund
  - {path: /payment/resume, required: false}
  - path: /subscription

  # A usage event is one per caller, meter and key, for ever, whatever else its body says.
  - &usage
    path: /subscription/usage
    required: false
    format: any
    namespace: body:meterCode
    compare: none
    ttl: never
    replay_merge: {duplicate: true}

  - path: /v1/payment/purchase
  - path: /v1/payment/authorization
  - path: /v1/payment/{id}/capture
  - path: /v1/payment/{id}/refund
  - path: /v1/payment/{id}/cancel
  - path: /v1/payment/{id}/cancel_or_refund
  - {path: /v1/payment/resume, required: false}
  - path: /v1/payment/refund
  - path: /v1/subscription
  - {<<: *usage, path: /v1/subscription/usage}
