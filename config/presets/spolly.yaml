# Spolly: a key on every POST.
#
# Checked against Spolly's JavaScript SDK: the key, Spolly-Account, the sk_test_ and sk_live_
# prefixes, the codes and `erro`. Not checked, since no copy of its documents was at hand: the
# length, the 24 hours, the wait and `mensagem`.
defaults:
  key: header:Idempotency-Key
  required: true
  max_key_length: 255
  namespace: header:Spolly-Account  # each connected account has its own keys
  # One key may be used with a test credential and with a live one. After an API key is rotated, the
  # same key and request in the same mode get 409, and are not forwarded.
  unique_keys: never
  credentials_change: true
  ttl: 24h
  wait: 30s  # concurrent callers wait, and all get the first one's answer
  error_body: {erro: "{code}", mensagem: "{detail}"}
  errors:
    key_missing: {code: idempotencia_em_falta}
    key_invalid: {code: idempotencia_invalida}
    key_reused: {code: idempotencia_reutilizada}

routes:
  - path: /v1/**
