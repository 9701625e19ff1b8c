# A trial on one machine: docker compose up --build
# The default password and token are public. Set POSTGRES_PASSWORD and ADMIN_TOKEN to change them.
name: idempotency-proxy

services:
  proxy:
    build: .
    environment:
      IDEMPOTENCY_PROXY_CONFIG: /etc/idempotency-proxy/proxy.yaml
      IDEMPOTENCY_PROXY_UPSTREAM: http://backend:9000
      IDEMPOTENCY_PROXY_DATABASE_URL: postgresql://idempotency@postgres/idempotency
      PGPASSWORD: &password ${POSTGRES_PASSWORD:-for-a-local-trial}
      ADMIN_TOKEN: ${ADMIN_TOKEN:-for-a-local-trial}
    volumes:
      - ./deploy/compose:/etc/idempotency-proxy:ro
    ports:
      - 127.0.0.1:8080:8080
      - 127.0.0.1:8081:8081
    # Compose stops the proxy before these, so both outlive its drain.
    depends_on:
      backend: {condition: service_healthy}
      postgres: {condition: service_healthy}
    stop_grace_period: 6m  # above drain; the default of 10s would leave open payments in doubt
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  # The sample backend. It has no published port, so every payment passes the proxy.
  backend:
    build: .
    entrypoint: [python, -m, proxy.demo, --listen, "0.0.0.0:9000"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9000))"]
      interval: 5s
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: idempotency
      POSTGRES_PASSWORD: *password
    volumes:
      - records:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: the server that initialises a new volume listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=idempotency]
      interval: 2s
      retries: 30
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/dashboard.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/provider.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/dashboard.json:ro
    ports:
      - 127.0.0.1:3000:3000
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  records:
