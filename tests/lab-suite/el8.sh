# shellcheck shell=bash disable=SC2119,SC2154
# The RPM's program on what RHEL 8 has. package.sh installs the RPM.

SUITE=${BASH_SOURCE[0]%/*}
EL8=$CARGO_TARGET_DIR/el8

# The symbol versions of glibc 2.28, GCC 8 and rdma-core 22, and the features of rpm 4.14.
OF_RHEL_8_0='^(/bin/sh|config\(ipoibd\) .*|findutils|gawk|iproute|kmod|procps-ng|systemd( >= 239)?|rtld\(GNU_HASH\)'
OF_RHEL_8_0+='|(lib(c|m)\.so\.6|libpthread\.so\.0|libdl\.so\.2|lib(rt|util)\.so\.1|ld-linux-x86-64\.so\.2)'
OF_RHEL_8_0+='\((GLIBC_2\.(1?[0-9]|2[0-8])(\.[0-9])?)?\)\(64bit\)'
OF_RHEL_8_0+='|libgcc_s\.so\.1\((GCC_[3-7][.0-9]*)?\)\(64bit\)'
OF_RHEL_8_0+='|libibverbs\.so\.1\((IBVERBS_1\.[015])?\)\(64bit\)|libibumad\.so\.3\((IBUMAD_1\.0)?\)\(64bit\)'
OF_RHEL_8_0+='|rpmlib\((CompressedFileNames|FileDigests|PayloadFilesHavePrefix|PayloadIsXz|TildeInVersions)\) .*)$'

# The settings that systemd 239 has, of those that the units need.
OF_SYSTEMD_239=(
    After Also Before CapabilityBoundingSet ConditionCapability DefaultDependencies Description
    DeviceAllow DevicePolicy Documentation Environment ExecReload ExecStart IgnoreOnIsolate LimitCORE
    KillMode LimitNICE LockPersonality MemoryDenyWriteExecute NoNewPrivileges OOMScoreAdjust
    ProtectControlGroups ProtectKernelTunables ReadWritePaths RemainAfterExit Requires Restart
    RestartSec RestrictAddressFamilies RestrictNamespaces RestrictRealtime StartLimitIntervalSec
    SystemCallArchitectures SystemCallErrorNumber SystemCallFilter Type WantedBy Wants WatchdogSec
)

settings_with() {
    printf '[[interface]]\ndevice = "vib2"\naddresses = ["%s/24", "fd00::2/64"]\n' "$1" >ipoibd.toml
}

# The RPM's program, on glibc 2.28 and rdma-core 28, with what 4.18 lacks hidden from it.
old_daemon_up() {
    local glibc=$EL8/libraries/x86_64-conda-linux-gnu/sysroot/lib64
    ip netns exec host2 env LD_PRELOAD="$SCRATCH/old-kernel.so" \
        "$glibc/ld-2.28.so" --inhibit-cache --library-path "$glibc:$EL8/libraries/lib" usr/bin/ipoibd run \
        --config "$SCRATCH/ipoibd.toml" --persist --socket "$(socket_of 2)" &>>"$(log_of 2)" &
    daemons[2]=$!
    wait_up 2
}

has_addresses() {
    [[ $(ip -n host2 -4 -oneline address show ipoib0 | awk '{ print $4 }' | sort | xargs) == "$1" ]]
}

test_the_rpm_needs_and_runs_on_only_what_rhel_8_has() {
    local package=("$CARGO_TARGET_DIR"/rpm/*.rpm) requirements settings
    [[ -e ${package[0]} ]] || fail "there is no RPM; run make rpm"
    requirements=$(rpm --dbpath "$SCRATCH/rpm" --query --requires --package "${package[0]}")
    contains "$requirements" 'IBVERBS_1\.1'
    contains "$requirements" 'GLIBC_2'
    same "$(grep -Ev "$OF_RHEL_8_0" <<<"$requirements")" ""

    cd "$SCRATCH" || return
    rpm2cpio "${package[0]}" | cpio --quiet -id './usr/bin/*' './usr/lib/systemd/system/*'
    settings=$(grep -rho '^[A-Za-z]\+' usr/lib/systemd/system)
    same "$(grep -Fxv -f <(printf '%s\n' "${OF_SYSTEMD_239[@]}") <<<"$settings")" ""
    fails grep -rq '^[^#]*modprobe@' usr/lib/systemd/system
    # systemd 239 does not know CAP_BPF, and a line with no name that it knows clears the set.
    fails grep -rqx 'CapabilityBoundingSet=CAP_BPF' usr/lib/systemd/system

    fabric_up
    kernel_up 1
    host_add 2
    gcc -shared -fPIC -nostdlib -o old-kernel.so "$SUITE/as-linux-4.18.c"
    settings_with 10.0.0.22
    old_daemon_up
    contains "$(<"/proc/${daemons[2]}/maps")" 'libc-2\.28\.so'
    same "$(grep '\.so' "/proc/${daemons[2]}/maps" | grep -Ev '/el8/libraries/|old-kernel')" ""

    # Without IFA_PROTO the daemon still knows which addresses it gave.
    ip -n host2 address add 10.9.0.2/24 dev ipoib0
    settings_with 10.0.0.2
    kill -HUP "${daemons[2]}"
    wait_for 30 has_addresses '10.0.0.2/24 10.9.0.2/24'

    wait_reaches 1 fd00::2
    tcp_is_exact 1 2 10.0.0.2 1
    tcp_is_exact 2 1 fd00::1 1
    listen 2 239.1.2.3
    wait_group_answers 1 239.1.2.3
    stop_listening 2 239.1.2.3

    # Without TUNSETCARRIER the kernel keeps the carrier on, but the daemon knows better.
    cable_pull 2
    wait_for 30 status_is 2 state down
    has_carrier 2 ipoib0
    cable_plug 2
    wait_up 2
    wait_reaches 1 10.0.0.2

    ipoibd_stop 2
    settings_with 10.0.0.23
    old_daemon_up
    wait_reaches 1 fd00::2
    has_addresses '10.0.0.23/24 10.9.0.2/24'
}
