# One image for every member. Any base with glibc, and Python 3.11 or later with its venv module, will do.
# The base's Python only runs the installers. Members run on conda-forge's, which has a build of torch without CUDA.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# For a site that reaches no public index: the URL of a folder of wheels, and that of a mirror of conda-forge.
ARG WHEELS=
ARG CHANNEL=conda-forge

ENV PATH=/opt/mpc/bin:$PATH MPC_PARTY_HOME=/state MPC_SERVICE_HOME=/state PYTHONUNBUFFERED=1
COPY . /src

# This is one layer, so that the installers and their caches take no room in the image.
# A mirror that must first fetch a file itself can take minutes to answer, so the installers wait and try again.
# A container's file system is read-only, so bytecode is written here, by importing what the members import.
# Compiling all of every library would make the image larger, and the build slower, for code that never runs.
RUN set -e; \
    cd /src; \
    export XDG_CACHE_HOME=/tmp/build/cache; \
    export PIP_TIMEOUT=180 PIP_RETRIES=8 UV_HTTP_TIMEOUT=180 UV_HTTP_RETRIES=8; \
    if [ -n "$WHEELS" ]; then index="--no-index --find-links=$WHEELS"; fi; \
    python3 -m venv /tmp/build; \
    /tmp/build/bin/pip install -q $index -c requirements.lock py-rattler uv; \
    /tmp/build/bin/python docker/conda_environment.py --channel="$CHANNEL" --install=/opt/mpc; \
    /tmp/build/bin/uv pip install -q --python /opt/mpc $index \
        -c requirements.lock --excludes docker/excluded.txt '.[encoders]'; \
    cd /opt/mpc/lib/python3.11/site-packages; \
    find . -type d -name tests -prune -exec rm -r {} +; \
    python -m compileall -q mpc_service parties; \
    python -c 'import parties.cli, parties.node.preload, mpc_service.cli, mpc_service.frontend.server'; \
    python -c 'import dp_accounting, matplotlib.figure, psycopg, pyarrow.parquet, sqlalchemy.dialects.postgresql'; \
    rm -r /tmp/build /opt/mpc/include; \
    cp /src/docker/demo_member.py /opt/demo_member.py; \
    useradd --uid 10001 --home-dir /state --shell /usr/sbin/nologin mpc; \
    install -d -o mpc -g mpc -m 700 /state
USER 10001:10001
