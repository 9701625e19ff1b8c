# The rules for the sample backend. Addresses come from docker-compose.yml.
watch: true
admin:
  tokens: {operator: "${ADMIN_TOKEN}"}
routes:
  - name: payments
    path: /payments
    mode: enforce  # try shadow: duplicates are then charged, and the dashboard counts them
    wait: 10s
    remember: {order: "body:reference"}
    # The sample backend has no accounts. A real probe must also name the caller.
    probe:
      path: "/payments?reference={order}"
      pick: data.0
      status: 201
