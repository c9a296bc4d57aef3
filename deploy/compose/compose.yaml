# Skerry on one machine, with PostgreSQL, Prometheus and Grafana. In this folder:
#   ./make-secrets && docker compose up -d --build
# Then give Prometheus a viewer's token, as docs/deploy.md says.
name: skerry

services:
  skerry:
    image: skerry:cpu
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args: {DEVICE: cpu}
    command: [serve]
    environment:
      SKERRY_SERVE_DATABASE: postgresql://skerry@postgres/skerry
      SKERRY_SERVE_DATABASE_PASSWORD_FILE: /run/secrets/postgres_password
      SKERRY_SERVE_TOKEN_FILE: /run/secrets/admin_token
      SKERRY_SERVE_DATA_ROOT: /data
      SKERRY_DASHBOARD_HOST: 0.0.0.0
      SKERRY_DASHBOARD_PORT: 8265
      HF_TOKEN: # from your shell, for gated models
    secrets: [admin_token, postgres_password]
    ports: ["127.0.0.1:8470:8470", "127.0.0.1:8265:8265"]
    volumes:
      - skerry:/var/lib/skerry
      - cache:/home/skerry
      - ${DATA_DIR:-./data}:/data:ro
    shm_size: 8gb # Docker's 64 MB is too little for Ray and NCCL
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 6m # running jobs save and pause first
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: skerry
      POSTGRES_PASSWORD_FILE: /run/secrets/postgres_password
    secrets: [postgres_password]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that sets up a new database answers on the socket file.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=skerry]
      interval: 5s
      retries: 24
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets:
      - {source: metrics_token, target: skerry_token}
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/skerry.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    secrets: [grafana_password]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped
    depends_on: [prometheus]

secrets:
  admin_token: {file: secrets/admin_token}
  metrics_token: {file: secrets/metrics_token}
  postgres_password: {file: secrets/postgres_password}
  grafana_password: {file: secrets/grafana_password}

volumes:
  skerry:
  cache:
  postgres:
  prometheus:
  grafana:
