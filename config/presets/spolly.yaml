# Spolly: a key on every POST.
#
# Checked against the source of Spolly's JavaScript SDK: the key, Spolly-Account, the codes and
# `erro`. Not checked, since no copy of its documents was at hand: the length, the 24 hours, the
# wait and `mensagem`.
defaults:
  key: header:Idempotency-Key
  required: true
  max_key_length: 255
  namespace: header:Spolly-Account  # each connected account has its own keys
  unique_keys: never  # one key may be used with a test credential and with a live one
  ttl: 24h
  wait: 30s  # concurrent callers wait, and all get the first one's answer
  error_body: {erro: "{code}", mensagem: "{detail}"}
  errors:
    key_missing: {code: idempotencia_em_falta}
    key_invalid: {code: idempotencia_invalida}
    key_reused: {code: idempotencia_reutilizada}

routes:
  - path: /v1/**
