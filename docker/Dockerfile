# One image for every member. Any base with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# The URL of a folder of wheels, for a site that reaches no package index. Without it, torch is the build without CUDA.
ARG WHEELS=
COPY pyproject.toml requirements.lock README.md LICENSE docker/unused.txt /src/
COPY mpc_service /src/mpc_service
COPY parties /src/parties
ENV PATH=/opt/mpc/bin:$PATH MPC_PARTY_HOME=/state MPC_SERVICE_HOME=/state PYTHONUNBUFFERED=1
RUN set -e; cd /src; python3 -m venv /opt/mpc; \
    if [ -n "$WHEELS" ]; then from="--no-index --find-links=$WHEELS"; else torch=--torch-backend=cpu; fi; \
    pip install -q --no-cache-dir $from -c requirements.lock uv; \
    uv pip install -q --no-cache --python /opt/mpc --compile-bytecode $from $torch \
        -c requirements.lock --excludes unused.txt '.[encoders]'; \
    pip uninstall -qy uv pip; \
    rm -r /opt/mpc/lib/*/site-packages/torch/include; \
    useradd --uid 10001 --home-dir /state --shell /usr/sbin/nologin mpc; \
    install -d -o mpc -g mpc -m 700 /state
COPY docker/demo_member.py /opt/demo_member.py
USER 10001:10001
