#!/bin/bash
# Sourced by recovery-*.sh and bench/scripts/recovery, after lib.sh.
# The daemon under test is on vib2. Its peers are another daemon on vib1, and the kernel on vib3.

DEFAULT_PARTITION='Default=0x7fff,ipoib:ALL=full;'
# Broadcast, all IPv4 hosts, all IPv6 nodes, and the solicited nodes of three addresses.
GROUP_COUNT=6
# No traffic uses these, so only an announcement can update a peer's entry for them.
QUIET_ADDRESSES=(10.0.0.102 fd00::102)
# The IPv6 address ends as the host's does, so the guest needs no group of its own.
GUEST_ADDRESSES=(10.0.0.20 fd00::20:0:2)

# --- OpenSM ---

# sm_option I 'NAME VALUE': for the next OpenSM on vibI.
sm_option() {
    local file=$IBLAB_STATE/opensm$1/opensm.conf
    mkdir -p "${file%/*}"
    [[ -e $file ]] ||
        printf '%s\n' 'force_log_flush TRUE' 'sminfo_polling_timeout 1000' 'polling_retry_number 3' >"$file"
    echo "$2" >>"$file"
}

standby_up() { sm_start "$1" && wait_for 60 sm_is "$1" STANDBY; }

# partitions LINE...: beside the default one.
partitions() { printf '%s\n' "$DEFAULT_PARTITION" "$@" | sm_partitions; }

# restart_with_lid I LID: restarts OpenSM with an edited cache.
restart_with_lid() {
    local entry
    printf -v entry '%s 0x%04x 0x%04x' "$(port_guid "$1")" "$2" "$2"
    sm_stop 0
    sed -i "s/^${entry%% *} .*/$entry/" "$IBLAB_STATE/opensm0/guid2lid"
    sm_start 0
}

# --- The adapter's and the SA's view, which owe nothing to the daemon's reports ---

# user_qp I: "qp QPN user STATE pkey KEY qkey KEY sq USED/SIZE rq USED/SIZE", for QPs with no SRQ.
user_qp() {
    local line
    while read -r line; do
        [[ $line != qp*user* || $line == *srq* ]] || echo "$line"
    done <"$VIB/vib$1/qps"
}

qpn_of() { local qp; qp=$(user_qp "$1") && echo "${qp:3:8}"; }
guest_qp() { grep ' user .* srq ' "$VIB/vib2/qps"; }
guest_qpn() { guest_qp | cut -d' ' -f2; }
qp_matches() { [[ $(user_qp "$1") =~ $2 ]]; }

# attachments I: "MGID MLID" for each group of the daemon's QP.
attachments() {
    awk '$1 == "qp" { ours = $3 == "user" } ours && $1 == "mgid" { print $2, $4 }' "$VIB/vib$1/qps" | sort
}

# memberships I: "MGID MLID Q_KEY MTU SL" for each group of which the port is a full member.
# It asks from vib0, since saquery's own choice may be a port that the test has impaired.
memberships() {
    saquery -C vib0 -t 500 --smkey 1 MCMR --gid "$(port_gid "$1")" 2>/dev/null | awk -F '[.]+' '
        { sub(/^[ \t]+/, ""); field[$1] = tolower($2) }
        $1 == "JoinState" && $2 ~ /[13579bdf]$/ {
            print field["MGID"], field["mlid"], field["qkey"], field["mtu"], field["SL"]
        }' | sort
}

# sa_agrees I [COUNT]: the QP is attached to exactly the port's groups, each at its present MLID.
sa_agrees() {
    local attached
    mapfile -t attached < <(attachments "$1")
    ((${#attached[@]} == ${2:-$GROUP_COUNT})) &&
        [[ $(memberships "$1" | cut -d' ' -f1,2) == "$(printf '%s\n' "${attached[@]}")" ]]
}

# --- Faults that the lab has no switch for ---

# The kernel's interface on the same port joins and leaves, in a namespace that the daemon cannot
# see. The SA keeps one membership for both, so ours goes too, and with no event.
delete_memberships() {
    local netdev=("/sys/class/infiniband/vib$1/device/net/"*)
    ip link set "${netdev[0]##*/}" up
    wait_for 30 grep -qx 1 "${netdev[0]}/carrier"
    ip link set "${netdev[0]##*/}" down
}

# set_port_mtu I CODE: 3 is 1024 bytes and 5 is 4096. It raises no event.
set_port_mtu() { ibportstate -C "vib$1" -D 0 1 mtu "$2" >/dev/null; }

# --- The host's view ---

link_file() { on "$1" cat "/sys/class/net/ipoib0/$2"; }
carrier_is() { [[ $(link_file "$1" carrier) == "$2" ]]; }

# identity I: the interface's index, MAC and addresses.
identity() {
    ip -n "host$1" address show ipoib0 |
        awk 'NR == 1 { print $1, $2 } $1 ~ /^(link|inet)/ { print $1, $2 }' | sort
}

# stat_of I JQ_PATH, and a condition on it: stat_exceeds I JQ_PATH NUMBER
stat_of() { ctl "$1" stats --json | jq -c "$2 // 0"; }
stat_exceeds() { (($(stat_of "$1" "$2") > $3)); }

# Host I finds both addresses of host 2 anew, which takes broadcast, multicast and unicast.
resolves() {
    ip -n "host$1" neigh flush all
    reaches "$1" 10.0.0.2 && reaches "$1" fd00::2
}

# --- What every event must leave alone ---

add_quiet_addresses() {
    ip -n host2 -batch - <<END
address add ${QUIET_ADDRESSES[0]}/24 dev ipoib0
address add ${QUIET_ADDRESSES[1]}/64 dev ipoib0 nodad preferred_lft 0
END
}

# subject_up [OPTION...]: the daemon under test, with two addresses that it did not set itself.
subject_up() {
    ipoibd_up 2 "$@"
    add_quiet_addresses
}

tcp_has_echoed() { [[ $(<"$SCRATCH/echoed") == *"$1" ]]; }
tcp_echoes() {
    local word=$EPOCHREALTIME
    echo "$word" >&"$tcp_input"
    wait_for 60 tcp_has_echoed "$word"
}

# remember_host PEER: notes what must remain, and opens the one TCP connection that PEER will accept.
remember_host() {
    peer=$1
    ip netns exec "host$peer" socat TCP-LISTEN:7001 PIPE &
    : >"$SCRATCH/echoed"
    exec {tcp_input}> >(exec ip netns exec host2 socat - "TCP:10.0.0.$peer:7001,retry=300,interval=0.1" >"$SCRATCH/echoed")
    tcp_echoes
    wait_for 30 sa_agrees 2
    old_identity=$(identity 2)
    old_qpn=$(qpn_of 2)
    old_carrier_changes=$(link_file 2 carrier_changes)
}

peer_reaches_guest() {
    local address
    for address in "${GUEST_ADDRESSES[@]}"; do wait_reaches "$peer" "$address"; done
}

# remember PEER: the same, and gives host 2 a guest that speaks only when it is spoken to.
remember() {
    modprobe macvlan
    host_add 20
    ip -n host2 link add link ipoib0 name eth0 netns host20 type macvlan mode bridge
    ip -n host20 -batch - <<END
link set eth0 addrgenmode none
link set eth0 up
address add ${GUEST_ADDRESSES[0]}/24 dev eth0
address add ${GUEST_ADDRESSES[1]}/64 dev eth0 nodad
END
    remember_host "$1"
    peer_reaches_guest
    old_guest_qpn=$(guest_qpn)
}

# The guest is reached, and has lost no buffer. It keeps its QPN for as long as the host does.
guest_is_intact() {
    [[ -v old_guest_qpn ]] || return 0
    peer_reaches_guest
    wait_for 30 guest_has_all_buffers
    [[ $(qpn_of 2) != "$old_qpn" ]] || same "$(guest_qpn)" "$old_guest_qpn"
}

guest_has_all_buffers() { [[ $(guest_qp) =~ srq\ ([0-9]+)/([0-9]+)$ && ${BASH_REMATCH[1]} == "${BASH_REMATCH[2]}" ]]; }

# The connection comes first, since it must resume with no help from the checks.
host_is_intact() {
    tcp_echoes
    same "$(identity 2)" "$old_identity"
}

recovered_with_any_qpn() {
    host_is_intact
    guest_is_intact
    wait_for 60 sa_agrees 2
    wait_for 60 resolves "$peer"
}

recovered() {
    recovered_with_any_qpn
    same "$(qpn_of 2)" "$old_qpn"
}

carrier_never_changed() { same "$(link_file 2 carrier_changes)" "$old_carrier_changes"; }

# --- Steady traffic ---

# The file is complete up to its last reply, whenever it is read.
replies() { grep -c ' time=' "$SCRATCH/pings$1" || true; }
has_replies() { (($(replies "$1") >= $2)); }
wait_replies() { wait_for 120 has_replies "$1" $(($(replies "$1") + $2)); }

# pings_start FROM ADDRESS INTERVAL
pings_start() {
    : >"$SCRATCH/pings$1"
    ip netns exec "host$1" ping -nD -i "$3" "$2" >>"$SCRATCH/pings$1" 2>/dev/null &
    wait_replies "$1" 1
}

# pings_lost FROM: up to the last reply.
pings_lost() {
    awk -F 'icmp_seq=' '/ time=/ && !seen[$2 + 0]++ { count++; if ($2 + 0 > last) last = $2 + 0 }
        END { print last - count }' "$SCRATCH/pings$1"
}

no_ping_was_lost() {
    wait_replies "$1" 5
    same "$(pings_lost "$1") lost" "0 lost"
}
