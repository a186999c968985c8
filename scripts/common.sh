# shellcheck shell=bash
# What the scripts share: installing what is missing, and building. Source it.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
build=${SHARDFS_BUILD:-$root/build}
venv=${XDG_CACHE_HOME:-$HOME/.cache}/shardfs/venv

# shellcheck disable=SC2034 # for the scripts that source this
build_packages=(gcc g++ meson ninja-build pkg-config python3 fuse3 libfuse3-dev liburing-dev
    libudev-dev libjansson-dev libssl-dev libvulkan-dev libdlpack-dev libopenblas0 lowdown)

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_get() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq "$@" >&2
}

install_packages() {
    if ! command -v dpkg-query >/dev/null; then
        echo "This is not Debian or Ubuntu. Assuming that it has the equivalents of: $*" >&2
        return
    fi
    local package missing=()
    for package in "$@"; do
        dpkg-query -Wf '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing ${missing[*]}" >&2
    apt_get update
    apt_get install -y --no-install-recommends "${missing[@]}"
}

# The environment is kept outside the checkout, since PyTorch takes minutes to install.
install_python_packages() {
    local wanted=$root/tests/requirements.txt
    [ -x "$venv/bin/pip" ] || /usr/bin/python3 -m venv "$venv"
    if ! cmp -s "$wanted" "$venv/requirements.txt"; then
        "$venv/bin/pip" install --quiet --requirement "$wanted"
        cp "$wanted" "$venv/requirements.txt"
    fi
}

# Any arguments go to meson setup.
build_project() {
    if [ ! -f "$build/build.ninja" ]; then
        meson setup "$build" "$root" "$@"
    elif [ $# -gt 0 ]; then
        meson setup --reconfigure "$build" "$root" "$@"
    fi
    meson compile -C "$build"
}
