# shellcheck shell=bash disable=SC2119
# ipoibd diagnose reaches each verdict. Host 2 asks about host 1.

# verdict_is VERDICT REGEX TARGET: the steps match too, and only "reachable" exits with 0.
verdict_is() {
    local report status=0
    report=$(ctl 2 diagnose --json "$3" 2>/dev/null) || status=$?
    contains "$report" "\"verdict\": \"$1\""
    contains "$report" "$2"
    same $status "$([[ $1 == reachable ]] && echo 0 || echo 1)"
}

# storage_partition MEMBERSHIP_1 MEMBERSHIP_2: full, limited, or none for host 1.
storage_partition() {
    local first
    first="$(port_guid 1)=$1, "
    sm_partitions <<END
Default=0x7fff,ipoib:ALL=full;
Storage=0x0001,ipoib:${first/*=none, /}$(port_guid 2)=$2, $(port_guid 3)=full;
END
}

has_pkey() { grep -qx "$2" /sys/class/infiniband/"vib$1"/ports/1/pkeys/[0-3]; }
sa_has_no_node() { [[ $(saquery -C vib0 NR) != *"$(port_guid "$1")"* ]]; }

test_every_verdict() {
    storage_partition full full
    fabric_up
    ipoibd_up 1 --pkey 0x1
    ipoibd_up 2 --pkey 0x1
    wait_reaches 2 10.0.0.1

    verdict_is no_route 'no route to 192.0.2.1' 192.0.2.1
    verdict_is no_answer 'no port has been heard' 10.0.0.9
    verdict_is reachable 'host1 vib1.* answers for fd00::1' fd00::1
    verdict_is reachable 'leads to LID' "$(port_guid 1)"
    echo '10.0.0.1 node1-ib' >>/etc/hosts
    contains "$(ctl 2 diagnose node1-ib)" '^verdict: reachable$'
    report_has 2 neighbours 'any(.neighbours[]; .node_description == "host1 vib1")'

    # The kernel on host 3 answers too, and then takes host 1's address as well.
    ipoib_up 3
    ipoib_child 3 1 10.0.0.3/24 10.0.0.1/24
    verdict_is reachable 'host3 vib3' 10.0.0.3
    verdict_is duplicate_address "$(port_guid 1).*$(port_guid 3)|$(port_guid 3).*$(port_guid 1)" 10.0.0.1
    ip -n host3 link delete ib0.8001
    verdict_is reachable "$(port_guid 1)" 10.0.0.1

    storage_partition limited limited
    sm_sweep
    wait_for 30 has_pkey 1 0x0001
    wait_for 30 status_is 2 limited_member true
    wait_up 1
    wait_up 2
    verdict_is both_limited 'make one of them a full member' 10.0.0.1

    storage_partition none full
    sm_sweep
    wait_for 30 status_is 1 reason "not in the port's table"
    wait_for 30 status_is 2 limited_member false
    wait_up 2
    verdict_is other_partition 'is not in partition 0x8001' 10.0.0.1

    storage_partition full full
    sm_sweep
    wait_up 1
    ipoibd_stop 1
    verdict_is no_answer 'is up, and not in the broadcast group' 10.0.0.1

    cable_pull 1
    wait_for 30 sa_has_no_node 1
    verdict_is port_down 'is not on the fabric' 10.0.0.1

    sm_stop
    verdict_is sm_unreachable 'does not answer' 10.0.0.1

    cable_pull 2
    wait_for 30 status_is 2 state down
    verdict_is link_down 'check the cable' 10.0.0.1
}
