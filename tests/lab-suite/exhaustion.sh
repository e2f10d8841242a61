# shellcheck shell=bash disable=SC2119,SC2154
# Many groups, and more than fit. The lab has 1,024 MLIDs, and 1,024 attachments for each adapter.

set_up() { sysctl -qw net.core.optmem_max=1048576; }

attachments_reach() { (($(user_qps 2 | grep -c "mgid $1") >= $2)); }

# The host sends 2,000 packets over some seconds. The capture shows each request that names the group.
a_flood_to_a_refused_group_is_quiet() {
    local requests
    capture_start
    on 2 ping -q -c 2000 -i 0.001 -l 20 -W 1 -L -I ipoib0 239.99.99.99 >/dev/null || true
    capture_stop "$SCRATCH/flood.pcap"
    # The MGID's last bytes appear once in each request and once in each refusal.
    requests=$(($(LC_ALL=C grep -aoP '\x00\x0f\x63\x63\x63' "$SCRATCH/flood.pcap" | wc -l) / 2))
    ((requests >= 1 && requests <= 20)) || fail "$requests requests went to the SA"
    (($(grep -Ec 'f63:6363|239\.99\.99\.99' "$(log_of 2)") <= 1))
}

has_refused_groups() { report_has 2 groups 'any(.groups[]; .reason // "" | test("resources|MLID"))'; }
has_reregistered() { report_has 2 stats '.ports[0].events.client_reregister > 0'; }

# The host has 1,100 groups. IPv6's sort after all the others, and must still be joined first.
essential_groups_survive_a_restart() {
    listen 2 239.3.0.{1..100}
    sm_restart
    wait_for 60 has_reregistered
    wait_for 120 has_refused_groups
    sa_member 2 ff12:601b:ffff::1
    sa_member 2 ff12:601b:ffff::1:ff00:2
    ip -n host1 neighbour flush all
    wait_reaches 1 fd00::2
}

test_a_thousand_groups_and_then_no_mlid() {
    fabric_up
    kernel_up 1
    ipoibd_up 2
    listen 2 239.1.{0..3}.{1..250}
    wait_for 120 attachments_reach ff12:401b:ffff::f01: 1000
    wait_group_answers 1 239.1.0.1
    wait_group_answers 1 239.1.3.250

    listen 2 239.2.0.{1..30}
    wait_for 60 has_refused_groups
    wait_reaches 1 10.0.0.2
    wait_group_answers 1 239.1.0.1
    a_flood_to_a_refused_group_is_quiet

    # Freed MLIDs go to the groups that were refused.
    stop_listening 2 239.1.0.{1..30}
    wait_for 120 attachments_reach ff12:401b:ffff::f02: 30
    wait_group_answers 1 239.2.0.30

    essential_groups_survive_a_restart
    ipoibd_stop 2
    same "$(saquery -t 5000 --smkey 1 MCMR --gid "$(port_gid 2)")" ""
}

# Solicited-node groups share an MLID here, so the adapter runs out first.
test_no_attachment_left() {
    fabric_up 0 --consolidate_ipv6_snm_req
    kernel_up 1
    ipoibd_up 2
    wait_reaches 1 fd00::2
    listen 2 ff02::1:ff01:{1..1040}
    wait_for 120 attachments_reach ff12: 1024
    wait_for 60 report_has 2 groups \
        'any(.groups[]; (.attached | not) and (.reason // "" | test("attachments")))'
    ip -n host1 neighbour flush all
    wait_reaches 1 10.0.0.2
    wait_reaches 1 fd00::2

    stop_listening 2 ff02::1:ff01:{1..40}
    wait_for 120 report_has 2 groups 'all(.groups[] | select(any(.holders[]; .why == "host")); .attached)'
}
