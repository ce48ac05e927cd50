#!/usr/bin/env bash
# Installs the package without the lock, with the newest or the lowest libraries that it allows, and runs the demo and
# some tests.
# Usage, in the checkout: tests/other_versions.sh newest|lowest TEST...
set -euo pipefail

declare -A resolutions=([newest]=highest [lowest]=lowest-direct)
resolution=${resolutions[$1]}
shift

environment=$(mktemp -d)
trap 'rm -rf "$environment"' EXIT
python=$environment/bin/python
.venv/bin/uv venv -q --python .venv/bin/python "$environment"

# torch takes gigabytes, so it is not installed again. The lock has its newest version, and the image its lowest.
printf '%s\n' torch torchvision > "$environment/excluded.txt"
.venv/bin/uv pip install -q --python "$python" --resolution "$resolution" --excludes "$environment/excluded.txt" \
  --requirements pyproject.toml --extra encoders .
.venv/bin/uv pip freeze -q --python "$python" | paste -s -d ' '

# What this environment lacks, which is torch and the tests' tools, comes from .venv, but not its pytest plugins.
site_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/bin/python -c "$site_packages" > "$("$python" -c "$site_packages")/locked.pth"
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

"$environment/bin/mpc-service" demo --out "$environment/results" > /dev/null

# With -P, the tests import the installed package. If it makes a call that a library has deprecated, the test fails.
filters=$(printf 'error::%s:mpc_service|parties\n' DeprecationWarning FutureWarning)
"$python" -P -m pytest -p pytest_timeout -o "filterwarnings=$filters" "$@"
