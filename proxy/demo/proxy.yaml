# The rules that `idempotency-proxy demo` runs with. Addresses come from its command line.
drain: 2s
admin:
  tokens: {demo: "${DEMO_TOKEN}"}
routes:
  - name: payments
    path: /payments
    wait: 10s
    remember: {order: "body:reference"}
    # With no absent_after, a payment that the backend does not list stays in doubt.
    probe:
      path: "/payments?reference={order}"
      pick: data.0
      status: 201
