# Run before each release. It stands apart so that no serving pod holds the owner's password.
apiVersion: batch/v1
kind: Job
metadata:
  name: idempotency-proxy-migrate
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: migrate
          image: registry.example.com/idempotency-proxy:3.0.0
          args: [migrate]
          env:
            - name: IDEMPOTENCY_PROXY_DATABASE_URL
              valueFrom:
                secretKeyRef: {name: idempotency-proxy-owner, key: DATABASE_URL}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
