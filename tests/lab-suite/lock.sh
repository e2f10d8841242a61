# shellcheck shell=bash disable=SC2119,SC2154
# The lock on a port and partition. package.sh has it between root and the service.

second_daemon_is_refused() {
    local output
    output=$(timeout 30 "$IPOIBD" run --device vib2 --socket "$SCRATCH/second.sock" 2>&1) &&
        fail "a second daemon ran"
    contains "$output" 'already runs on vib2'
}

test_the_lock_is_out_of_a_users_reach_and_outlasts_a_replug() {
    fabric_up
    ipoibd_up 2
    local file locked=()
    for file in "/proc/${daemons[2]}/fdinfo/"*; do
        if grep -qs '^lock:' "$file"; then locked+=("$(readlink "${file/fdinfo/fd}")"); fi
    done
    same "${#locked[@]}" 1
    contains "$(setpriv --reuid=nobody --regid=nogroup --clear-groups flock -n "${locked[0]}" true 2>&1)" \
        'permission denied'

    # The adapter comes back with new device files.
    hca_unplug 2
    wait_for 30 status_is 2 state down
    hca_plug 2
    wait_up 2
    second_daemon_is_refused
}
