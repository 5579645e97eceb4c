# Sourced by the scripts beside it. They work in $scratch, outside the checkout at $root.
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

packages_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

# An empty environment that borrows .venv's dependencies, but not its editable install of ours.
new_env() {
  "$root/.venv/bin/python" -m venv "$1"
  packages_of "$root/.venv" >"$(packages_of "$1")/dependencies.pth"
}

install_into() {
  "$1/bin/python" -m pip install --quiet --no-deps --ignore-installed "${@:2}"
}
