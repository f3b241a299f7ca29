# Sourced by the other scripts. PYTHON chooses the interpreter of a new environment.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv

# ensure_environment [EXTRA]: installs the checkout, unless that is done for these very sources.
ensure_environment() {
  local stamp
  stamp=$(cat "$ROOT"/pyproject.toml "$ROOT"/jaxllm/kernels/{cpu/src/*,cuda/src/*.cc} | cksum)
  [ "$(cat "$VENV/installed-${1:-base}" 2>/dev/null)" = "$stamp" ] && return
  echo "Setting up $VENV; this takes a few minutes, once." >&2
  [ -x "$VENV/bin/pip" ] || "${PYTHON:-python3}" -m venv "$VENV"
  "$VENV/bin/pip" install --quiet --no-compile --editable "$ROOT${1:+[$1]}" >&2
  echo "$stamp" | tee "$VENV/installed-base" >"$VENV/installed-${1:-base}"
}
