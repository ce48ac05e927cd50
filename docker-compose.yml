# A whole consortium on one machine, to try it out. docs/containers.md describes it, and docs/pilot.md the real thing.
x-confined: &confined
  read_only: true
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-member: &member
  <<: *confined
  build:
    context: .
    dockerfile: docker/Dockerfile
    network: ${MPC_BUILD_NETWORK:-default}
    args:
      BASE: ${MPC_PYTHON_IMAGE:-python:3.11-slim-bookworm}
      WHEELS: ${MPC_WHEELS:-}
      CHANNEL: ${MPC_CONDA_CHANNEL:-conda-forge}
  entrypoint: [python, /opt/demo_member.py]
  tmpfs: [/tmp]
  networks: [members]
  healthcheck: &healthcheck
    test: [CMD, python, -c, "import ssl; ssl.get_server_certificate(('127.0.0.1', 7000), timeout=5)"]
    interval: 5s
    timeout: 10s
    retries: 6
    start_period: 180s

services:
  north:
    <<: *member
    command: [north, --threads=1]
    volumes: ["north:/state"]
  south:
    <<: *member
    command: [south, --threads=1]
    volumes: ["south:/state"]
  west:
    <<: *member
    command: [west, --threads=1]
    volumes: ["west:/state"]
  dealer:
    <<: *member
    command: [dealer, --threads=1]
    volumes: ["dealer:/state"]

  frontend:
    <<: *member
    command: [frontend, --host=0.0.0.0]
    volumes: ["frontend:/state"]
    environment:
      MPC_SERVICE_DATABASE: postgresql://postgres:${MPC_DATABASE_PASSWORD:-demo}@database/postgres
      MPC_PORT: ${MPC_PORT:-8000}
    networks: [members, database, outside]
    ports: ["127.0.0.1:${MPC_PORT:-8000}:8000"]
    depends_on:
      database: {condition: service_healthy}
    healthcheck:
      <<: *healthcheck
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client, ssl; trusted = ssl.create_default_context(cafile='/state/certificate.pem');
          rest = http.client.HTTPSConnection('127.0.0.1', 8000, context=trusted); rest.request('GET', '/healthz');
          assert rest.getresponse().status == 200

  database:
    <<: *confined
    image: ${MPC_POSTGRES_IMAGE:-postgres:17-bookworm}
    user: "999:999"
    environment:
      POSTGRES_PASSWORD: ${MPC_DATABASE_PASSWORD:-demo}
      # One place under every image, so that PostgreSQL refuses another version's data and does not start afresh.
      PGDATA: /var/lib/postgresql/cluster
    # An earlier release kept the data at the top of the volume.
    command:
      - bash
      - -c
      - |
        if [ -e /var/lib/postgresql/PG_VERSION ]; then export PGDATA=/var/lib/postgresql; fi
        exec docker-entrypoint.sh postgres
    volumes:
      - database:/var/lib/postgresql
      # Images before 18 declare a volume here, which would be left behind by each `down`. It stays empty.
      - {type: tmpfs, target: /var/lib/postgresql/data}
    tmpfs: [/tmp, "/run/postgresql:uid=999,gid=999"]
    networks: [database]
    healthcheck:
      <<: *healthcheck
      test: [CMD, pg_isready, --host=127.0.0.1]

networks:
  members: {internal: true}
  database: {internal: true}
  outside: {}

volumes: {north: {}, south: {}, west: {}, dealer: {}, frontend: {}, database: {}}
