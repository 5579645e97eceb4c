# Sourced by the scripts beside it. They work in $scratch, outside the checkout at $root.
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(cd "$root" && cd "${VENV:-.venv}" && pwd)/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

packages_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

# An empty environment that borrows torch and its neighbours, but not the editable install of ours.
new_env() {
  "$python" -m venv "$1"
  "$python" -c 'from importlib.metadata import distribution as d; print(d("torch").locate_file(""))' \
    >"$(packages_of "$1")/dependencies.pth"
}

install_into() {
  "$1/bin/python" -m pip install --quiet --no-deps --ignore-installed "${@:2}"
}
