# shellcheck shell=bash
# Installs the programs that the interop tests and the linters need, and puts them on PATH.
# Source it from the repository's root. It needs micromamba, python3, npm and apt-get.

interop=$PWD/tests/interop
cache=$interop/.cache
conda_packages=(redis-server=8.8 grpcurl=1.9 buf=1.66)
# program:package
apt_packages=(shellcheck:shellcheck chromium:chromium systemd-analyze:systemd tclsh:tcl)

# once NAME WANTED COMMAND...: runs COMMAND unless it last succeeded for the same WANTED.
once() {
    local stamp=$cache/$1.stamp wanted=$2
    shift 2
    [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
    rm -f "$stamp"
    "$@"
    echo "$wanted" >"$stamp"
}

install_conda() {
    rm -rf "$cache/conda"
    micromamba create --quiet --yes --prefix "$cache/conda" --channel conda-forge "${conda_packages[@]}"
}

install_python() {
    python3 -m venv --clear "$cache/python"
    "$cache/python/bin/pip" install --quiet --disable-pip-version-check -r "$interop/requirements.txt"
}

# Unpacked, not installed: the package would start a Prometheus server.
install_promtool() {
    rm -rf "$cache/prometheus"
    mkdir "$cache/prometheus"
    ((EUID)) || apt-get -qq update
    (cd "$cache/prometheus" && apt-get -qq download prometheus && dpkg-deb --extract ./*.deb .)
}

install_apt() {
    local pair missing=()
    for pair in "${apt_packages[@]}"; do
        command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    if ((EUID)); then
        echo "install these first: sudo apt-get install ${missing[*]}" >&2
        return 1
    fi
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

mkdir -p "$cache"
install_apt
once conda "${conda_packages[*]}" install_conda
once promtool debian install_promtool
once redis-source debian "$interop/redis-source" "$cache/redis-source"
once python "$(cksum <"$interop/requirements.txt")" install_python
once node "$(cksum <"$interop/package-lock.json")" npm ci --prefix "$interop" --loglevel error --no-audit --no-fund
PATH=$cache/python/bin:$cache/conda/bin:$interop/node_modules/.bin:$cache/prometheus/usr/bin:$PATH
