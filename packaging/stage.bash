# shellcheck shell=bash disable=SC2154
# Lays out the files that both packages hold. The caller sets $binary, and then calls stage.

packaging=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
source=$(dirname "$packaging")
# shellcheck disable=SC2034
target=$(readlink -m "${CARGO_TARGET_DIR:-$source/target}")

die() { echo "${0##*/}: $*" >&2; exit 1; }

# put DIRECTORY FILE...
put() { install -D -m 644 -t "$root/$1" "${@:2}"; }

# "ipoibd 0.2.0 (1a2b3c4 2026-12-31 18:00:00)" gives 0.2.0+20261231180000.1a2b3c4, so that a later
# commit's package upgrades an earlier one's. A tilde sorts a pre-release before its release.
package_version() {
    local release commit time
    read -r _ release commit time < <("$binary" --version)
    echo "${release//-/\~}${commit:++${time//[^0-9]/}.${commit#(}}"
}

# stage ZSH_DIRECTORY CNI_DIRECTORY: sets $version, and fills $root in a temporary folder $work.
# shellcheck disable=SC2034
stage() {
    [[ -f $binary && -x $binary ]] || die "$binary is not a program; build it with: make build"
    version=$(package_version)
    : "${SOURCE_DATE_EPOCH:=$(git -C "$source" log -1 --format=%ct 2>/dev/null || date +%s)}"
    export SOURCE_DATE_EPOCH
    maintainer="${DEBFULLNAME:-ipoibd maintainers} <${DEBEMAIL:-root@localhost}>"

    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    root=$work/debian/ipoibd
    stage_program "$@"
    stage_service
    stage_manual
}

stage_program() {
    install -D --strip "$binary" "$root/usr/bin/ipoibd"
    mkdir -p "$work/man" "$work/completions"
    install -D "$packaging/cni-plugin" "$root/$2/ipoibd"
    "$binary" generate man "$work/man" --date "$(date -ud "@$SOURCE_DATE_EPOCH" +%F)" >/dev/null
    "$binary" generate completions "$work/completions" >/dev/null

    local section
    gzip -9n "$work"/man/*
    for section in $(find "$work/man" -type f | awk -F. '{ print $(NF - 1) }' | sort -u); do
        put "usr/share/man/man$section" "$work"/man/*".$section.gz"
    done
    mv "$work/completions/ipoibd.bash" "$work/completions/ipoibd"
    put usr/share/bash-completion/completions "$work/completions/ipoibd"
    put "$1" "$work/completions/_ipoibd"
    put usr/share/fish/vendor_completions.d "$work/completions/ipoibd.fish"
}

stage_service() {
    "$binary" check-config "$packaging/ipoibd.toml" >/dev/null
    put etc/ipoibd "$packaging/ipoibd.toml"
    put usr/lib/systemd/system "$packaging"/systemd/*.service
    put usr/lib/systemd/network "$packaging"/systemd/*.link
    put usr/lib/udev/rules.d "$packaging"/systemd/*.rules
    put usr/lib/sysusers.d "$packaging/systemd/ipoibd.conf"
    put usr/share/ipoibd/monitoring "$packaging"/monitoring/{alerts.yml,dashboard.json}
}

stage_manual() {
    local doc=usr/share/doc/ipoibd
    put $doc/docs "$source"/docs/*
    # The package has no source tree for these links to lead to.
    sed -Ei 's|\[([^]]*)\]\(\.\./([^)]*)\)|\1 (\2 in the source)|g' "$root/$doc"/docs/*.md
    put $doc/examples "$packaging"/examples/*
    put $doc "$packaging/debian/copyright" "$source"/{README.md,CHANGELOG.md,CONTRIBUTING.md,LICENSE*}
}

# Prints a package's script, with the functions that it sources written into it.
standalone_script() {
    sed -e '/^# shellcheck source=/d' -e "\\|^\\. .*/hooks.sh\$|{r $packaging/hooks.sh" -e 'd}' "$1"
}
