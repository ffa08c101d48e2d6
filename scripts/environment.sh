# Sourced by scripts that have set $root to the checkout. `environment EXTRAS` makes sure that
# $root/.venv holds the package with those extras, as pyproject.toml describes it today.
# Whenever it installs, it takes the newest version of every dependency.

# Installing skips the bytecode, most of which is never used, so Python must be free to write it.
unset PYTHONDONTWRITEBYTECODE

environment() {
    extras=$1
    venv=$root/.venv
    wanted="$root $(cksum <"$root/pyproject.toml")"
    # A virtual environment holds absolute paths, so it breaks when the checkout or Python moves.
    if [ "$(cat "$venv/location" 2>/dev/null)" != "$root" ] ||
        ! "$venv/bin/python" -c '' 2>/dev/null; then
        python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "pdd-stream needs Python 3.11 or later as python3." >&2
            exit 2
        }
        python3 -m venv --clear "$venv" >&2
        echo "$root" >"$venv/location"
    fi
    if [ "$(cat "$venv/installed-$extras" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing pdd-stream${extras:+[$extras]} into $venv" >&2
        install --upgrade --upgrade-strategy eager --editable "$root${extras:+[$extras]}"
        case $extras in test*) install_s3_client_and_server ;; esac
        echo "$wanted" >"$venv/installed-$extras"
    fi
}

install() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@" >&2
}

# Both need one botocore, each within narrow bounds. Asked for together, pip tries hundreds of
# releases, so the client chooses it and the server follows.
install_s3_client_and_server() {
    install s3fs
    botocore=$("$venv/bin/python" -c 'import botocore; print(botocore.__version__)')
    install "moto[s3]>=5" flask flask-cors "botocore==$botocore" "boto3==$botocore"
}
