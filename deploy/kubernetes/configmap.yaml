apiVersion: v1
kind: ConfigMap
metadata:
  name: idempotency-proxy
data:
  proxy.yaml: |
    watch: true  # an edit to the rules here reaches running pods
    drain: 5m    # if you raise it, raise terminationGracePeriodSeconds too
    upstream:
      url: http://127.0.0.1:9000
    database:
      url: ${DATABASE_URL}
      migrate: false  # migrate.yaml does that, as the owner
    admin:
      tokens: {operator: "${ADMIN_TOKEN}"}
    limits:
      request_body: 1MiB  # parsing a large body takes many times its size; mind the memory limit
    encryption:
      keys: ["${ENCRYPTION_KEY_1}"]
    defaults:
      mode: shadow  # counts duplicates and stops none; change it to enforce after the trial
    routes:
      - name: payments
        path: /payments
