# Coppice on one machine. See docs/deployment.md.
name: coppice

x-service: &service
  init: true # Jobs and sandboxes leave orphans, which someone has to reap.
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local} # Unlike the default, it rotates.

x-instance: &instance
  DATABASE_URL: postgresql://coppice:${POSTGRES_PASSWORD:?see .env.example}@postgres:5432/coppice
  REDIS_URL: redis://:${VALKEY_PASSWORD:?see .env.example}@valkey:6379/0
  COPPICE_SECRET_KEY: ${COPPICE_SECRET_KEY:?see .env.example}
  COPPICE_ENCRYPTION_KEY: ${COPPICE_ENCRYPTION_KEY:?see .env.example}
  COPPICE_WEBHOOK_HOSTS: ${COPPICE_WEBHOOK_HOSTS:-}
  COPPICE_LOG_FORMAT: ${COPPICE_LOG_FORMAT:-text}
  COPPICE_LOG_LEVEL: ${COPPICE_LOG_LEVEL:-warning}

x-worker: &worker
  <<: *service
  environment:
    <<: *instance
    # Passed on where .env sets them.
    HF_TOKEN:
    WANDB_API_KEY:
    COPPICE_SLOTS:
    COPPICE_ALLOW_UNSANDBOXED:
    COPPICE_TRUSTED_MODELS:
  volumes:
    - home:/data
    - cache:/home/coppice/.cache
  # Compose stops services in the opposite order, so a run still has its database while it saves.
  depends_on:
    web: {condition: service_healthy}
  # A run has 300 s to save its checkpoint, and the worker then queues it again.
  stop_grace_period: 330s
  # NCCL and vLLM talk through shared memory. This is a limit, and reserves nothing.
  shm_size: 16gb

x-checks: &checks
  interval: 30s
  timeout: 20s
  retries: 3
  start_period: 5m

services:
  postgres:
    <<: *service
    image: postgres:18-trixie
    user: postgres
    # Every job and every request has connections of its own.
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: coppice
      POSTGRES_DB: coppice
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?see .env.example}
    volumes: ["database:/var/lib/postgresql"]
    shm_size: 1gb
    stop_grace_period: 60s
    healthcheck:
      <<: *checks
      # Over TCP, because the server that sets up a new database answers on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, coppice]

  valkey:
    <<: *service
    image: valkey/valkey:9-alpine
    user: valkey
    # Wake-ups, endpoints' requests in transit and rate counters need not outlive it, so it saves nothing.
    command: [valkey-server, --save, "", --requirepass, "${VALKEY_PASSWORD:?see .env.example}"]
    environment:
      REDISCLI_AUTH: ${VALKEY_PASSWORD:?see .env.example}
    healthcheck:
      <<: *checks
      test: [CMD, valkey-cli, -e, -p, "6379", ping]

  web:
    <<: *service
    build: {context: .., dockerfile: docker/Dockerfile, target: web}
    command: [coppice, up, --no-worker, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *instance
      COPPICE_PUBLIC_URL: ${COPPICE_PUBLIC_URL:-http://127.0.0.1:${COPPICE_PORT:-8000}}
      # The proxy has no fixed address, but Docker's first networks lie in this range.
      COPPICE_TRUSTED_PROXIES: ${COPPICE_TRUSTED_PROXIES:-172.16.0.0/12}
      # Passed on where .env sets them.
      COPPICE_ALLOWED_HOSTS:
      COPPICE_HSTS_SECONDS:
      COPPICE_METRICS_TOKEN:
      COPPICE_REQUESTS_PER_MINUTE:
    ports: ["${COPPICE_BIND:-127.0.0.1}:${COPPICE_PORT:-8000}:8000"]
    volumes: ["home:/data"]
    depends_on:
      postgres: {condition: service_healthy}
      valkey: {condition: service_healthy}
    stop_grace_period: 30s
    healthcheck:
      <<: *checks
      # Docker may put proxy variables into a container, which must not divert this.
      test:
        - CMD
        - python
        - -c
        - import httpx; httpx.get("http://127.0.0.1:8000/healthz?worker=optional", timeout=15, trust_env=False).raise_for_status()

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: .., dockerfile: docker/Dockerfile, target: gpu-worker}
    command: [coppice, worker, --name, gpu]
    ulimits: {memlock: -1} # NCCL pins memory.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    healthcheck:
      <<: *checks
      test: [CMD, python, -m, webapp.workers.check, gpu]

  cpu-worker:
    <<: *worker
    profiles: [cpu]
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu-worker}
    command: [coppice, worker, --name, cpu]
    healthcheck:
      <<: *checks
      test: [CMD, python, -m, webapp.workers.check, cpu]

  proxy:
    <<: *service
    profiles: [tls]
    build: {context: .., dockerfile: docker/Dockerfile, target: proxy}
    cap_add: [NET_BIND_SERVICE] # The program is marked with it, and cannot start without.
    environment:
      COPPICE_PUBLIC_URL:
    ports: ["80:80", "443:443"]
    volumes: ["certificates:/data"]
    depends_on:
      web: {condition: service_healthy}
    healthcheck:
      <<: *checks
      test: [CMD, nc, -z, 127.0.0.1, "443"]

volumes:
  database:
  home:
  cache:
  certificates:
