#!/usr/bin/env bash
# Runs a `flwr` command against the SuperLink of DIR, such as `supernode register KEY`, `run .` or `ls`.
set -euo pipefail
FLWR_HOME=$(cd "${1:?usage: flwr.sh DIR COMMAND...}/flower" && pwd)
export FLWR_HOME FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
exec flwr "${@:2}"
