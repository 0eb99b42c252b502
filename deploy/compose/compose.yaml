# Run ./make-secrets, edit config/gateway.hcl, then: docker compose up --build --detach
# Ports are published on loopback only. TLS ends at nginx on the host; see ../nginx.conf.

name: llmflow

services:
  gateway:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    restart: unless-stopped
    # shutdown_grace, and 30 s to end the last requests and store the spool.
    stop_grace_period: 60s
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ports: ["127.0.0.1:8080:8080"]
    volumes:
      # The folder, since a mounted file would not follow an editor that replaces it.
      - ./config:/etc/llmflow:ro
      - gateway:/var/lib/llmflow
    secrets: [master.key, cache-salt.key, secret.key, metrics.token, engine.key, postgres.url, valkey.url]
    depends_on:
      postgres: {condition: service_healthy}
      valkey: {condition: service_started}

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: llmflow
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres.password
    volumes: ["postgres:/var/lib/postgresql/data"]
    secrets: [postgres.password]
    healthcheck:
      # Over TCP: while it creates the database, a passing server answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, llmflow]
      interval: 2s
      retries: 60

  valkey:
    image: valkey/valkey:9
    restart: unless-stopped
    # It holds live state only, which the gateway builds up again.
    command: [valkey-server, /run/secrets/valkey.conf, --save, ""]
    secrets: [valkey.conf]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    secrets: [metrics.token]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana.password
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/llmflow.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/llmflow.yml:ro
      - ../monitoring/dashboard.json:/etc/grafana/dashboards/llmflow.json:ro
      - grafana:/var/lib/grafana
    secrets: [grafana.password]

networks:
  default:
    ipam:
      # Fixed, so that trusted_proxies can name the address from which the host's nginx arrives.
      config: [{subnet: 172.30.80.0/24, gateway: 172.30.80.1}]

volumes:
  gateway:
  postgres:
  prometheus:
  grafana:

secrets:
  master.key: {file: secrets/master.key}
  cache-salt.key: {file: secrets/cache-salt.key}
  secret.key: {file: secrets/secret.key}
  metrics.token: {file: secrets/metrics.token}
  engine.key: {file: secrets/engine.key}
  postgres.password: {file: secrets/postgres.password}
  postgres.url: {file: secrets/postgres.url}
  valkey.conf: {file: secrets/valkey.conf}
  valkey.url: {file: secrets/valkey.url}
  grafana.password: {file: secrets/grafana.password}
