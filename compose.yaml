# A server that updates itself, with its facts in PostgreSQL. docs/runbook.md has the steps.
services:
  mindrec:
    build: .
    command:
      - serve
      - --model=/data/model
      - --items=/shop/items.csv
      - --watch=/shop/events
      - --events
      - --set-items
      - --update-every=1h
      - --workers=${MINDREC_WORKERS:-2}
      - --host=0.0.0.0
    environment:
      MINDREC_API_KEY: ${MINDREC_API_KEY:?set it to a long random text}
      MINDREC_STORE: postgresql://mindrec@database/mindrec
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a long random text}
    volumes:
      - model:/data
      - ./shop:/shop:ro
    ports:
      # Loopback only. For other machines, put a proxy with TLS in front.
      - 127.0.0.1:8000:8000
    depends_on:
      database:
        condition: service_healthy
    init: true
    restart: unless-stopped
    # The server takes up to 21 seconds to finish its requests.
    stop_grace_period: 30s
    logging: &rotating
      driver: local

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: mindrec
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a long random text}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # By TCP, because the server that first sets the database up listens only on its socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mindrec]
      interval: 5s
      retries: 20
    restart: unless-stopped
    logging: *rotating

  prometheus:
    image: prom/prometheus:v2.53.0
    profiles: [monitoring]
    # Prometheus reads a key only from a file.
    entrypoint:
      - sh
      - -c
      - printf %s "$$MINDREC_API_KEY" > /tmp/mindrec-key && exec prometheus --config.file=/deploy/prometheus.yml --storage.tsdb.path=/prometheus
    environment:
      MINDREC_API_KEY: ${MINDREC_API_KEY:?set it to a long random text}
    volumes:
      - ./deploy:/deploy:ro
      - prometheus:/prometheus
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped
    logging: *rotating

volumes:
  model:
  database:
  prometheus:
