# shellcheck shell=bash disable=SC2119,SC2120
# Functions for the tests, on top of the lab's. README.md describes them.
# I is the number of an adapter, of its namespace hostI, and of the daemon there.

# shellcheck source=tests/lab/guest/lib.sh
source "$IBLAB_LIB"

: "${SCRATCH:=/run/test}"
# shellcheck disable=SC2034
BROADCAST=ff12:401b:ffff::ffff:ffff
declare -gA daemons=()

# jq itself takes ten times as long to start, which in the guest is most of a second.
jq() { gojq "$@"; }

# --- For the runner ---

begin_test() {
    set -eEuo pipefail
    trap '((BASH_SUBSHELL)) || show_callers >&2' ERR
    trap '(($? == 0)) || describe_failure' EXIT
    if declare -F set_up >/dev/null; then set_up; fi
}

show_callers() {
    local depth line function file
    for ((depth = 0; depth < ${#FUNCNAME[@]} - 1; depth++)); do
        read -r line function file < <(caller $depth) || break
        echo "failed in $function, at ${file##*/}:$line"
    done
}

describe_failure() {
    local i
    for i in "${!daemons[@]}"; do
        echo "==> vib$i <=="
        ctl "$i" status || true
        counters "$i"
    done
}

# --- Checks ---

fail() { echo "$*" >&2; return 1; }

# fails COMMAND...: stops the test if the command succeeds, which "!" would not do.
fails() { ! "$@" &>/dev/null || fail "this should have failed: $*"; }

# same ACTUAL EXPECTED
same() { [[ $1 == "$2" ]] || fail "got \"$1\", expected \"$2\""; }

# contains TEXT REGEX, ignoring case.
contains() { grep -Eiq -- "$2" <<<"$1" || fail "expected /$2/ in: $1"; }

# --- The daemon ---

socket_of() { echo "$SCRATCH/ipoibd$1.sock"; }
log_of() { echo "$SCRATCH/ipoibd$1.log"; }

# ctl I COMMAND [ARGUMENT...]
ctl() { "$IPOIBD" "$2" --socket "$SCRATCH/ipoibd$1.sock" "${@:3}"; }

answers() { ctl "$1" status &>/dev/null; }
answers_or_is_gone() { answers "$1" || process_is_gone "${daemons[$1]}"; }

# ipoibd_launch I [OPTION...]: `ipoibd run` with only these options. Waits for its socket.
ipoibd_launch() {
    local workers=()
    [[ -z ${IBLAB_WORKERS:-} || $* =~ --(config|workers) ]] || workers=(--workers "$IBLAB_WORKERS")
    host_add "$1"
    ip netns exec "host$1" "$IPOIBD" run --socket "$(socket_of "$1")" "${workers[@]}" "${@:2}" &>>"$(log_of "$1")" &
    daemons[$1]=$!
    wait_for 60 answers_or_is_gone "$1"
    ! process_is_gone "${daemons[$1]}" || fail "ipoibd on vib$1 exited at once"
}

# ipoibd_start I [OPTION...]: on vibI, without waiting for the link.
ipoibd_start() { ipoibd_launch "$1" --device "vib$1" "${@:2}"; }

wait_up() { ctl "$1" wait --timeout 60 >/dev/null; }

# ipoibd_up I [OPTION...]: with the addresses 10.0.0.I and fd00::I, and a link that works.
ipoibd_up() {
    ipoibd_start "$1" --address "10.0.0.$1/24" --address "fd00::$1/64" "${@:2}"
    wait_up "$1"
}

# ipoibd_stop I [SIGNAL]: unless that is KILL, the daemon must exit with 0.
ipoibd_stop() {
    local pid=${daemons[$1]} status=0
    kill -s "${2:-TERM}" "$pid"
    wait_for 60 process_is_gone "$pid"
    wait "$pid" || status=$?
    unset "daemons[$1]"
    [[ $status == 0 || ${2:-} == KILL ]] || fail "ipoibd on vib$1 exited with $status"
}

# status I FIELD: of the first interface.
status() { ctl "$1" status --json | jq -r ".interfaces[0].$2"; }

# status_is I FIELD REGEX
status_is() { [[ $(status "$1" "$2") =~ $3 ]]; }

# report_has I status|groups|neighbours|stats JQ_CONDITION
report_has() { ctl "$1" "$2" --json | jq -e "$3" >/dev/null; }

# group_is I MGID JQ_CONDITION
group_is() { report_has "$1" groups "any(.groups[]; .mgid == \"$2\" and ($3))"; }

# bond_add OPTION...: host 2 gets bond0 over its interfaces ipoib2 and ipoib3.
bond_add() {
    ip -n host2 -batch - <<END
link add bond0 $*
link set ipoib2 down
link set ipoib2 master bond0
link set ipoib3 down
link set ipoib3 master bond0
link set bond0 up
END
}

# --- The fabric's view ---

kernel_up() { ipoib_up "$1" "10.0.0.$1/24" "fd00::$1/64"; }

# sa_lacks I MGID: the SA answers, and does not list the port.
sa_lacks() {
    local records
    records=$(saquery -t 5000 --smkey 1 MCMR --mgid "$2" --gid "$(port_gid "$1")") &&
        [[ $records != *PortGid* ]]
}

# The QPs of programs, each followed by its attachments.
user_qps() { awk '$1 == "qp" { ours = $3 == "user" } ours' "$VIB/vib$1/qps"; }

is_attached() { [[ $(user_qps "$1") == *"mgid $2 "* ]]; }
is_detached() { ! is_attached "$@"; }

# --- Traffic ---

# reaches I ADDRESS [PING_OPTION...]
reaches() { on "$1" ping -q -c1 -W1 "${@:3}" "$2" &>/dev/null; }
wait_reaches() { wait_for 30 reaches "$@"; }

listening() { [[ $(on "$1" ss -Hltn "sport = $2") ]]; }

# tcp_is_exact FROM TO ADDRESS [MIB]: sends random bytes from host FROM to host TO, and compares.
tcp_is_exact() {
    local receiver address=$3
    [[ $address != *:* ]] || address=[$address]
    head -c "${4:-4}M" /dev/urandom >"$SCRATCH/sent"
    ip netns exec "host$2" socat -u -b 65536 TCP6-LISTEN:7000,reuseaddr "CREATE:$SCRATCH/received" &
    receiver=$!
    wait_for 30 listening "$2" 7000
    on "$1" socat -u -b 65536 "OPEN:$SCRATCH/sent" "TCP:$address:7000"
    wait $receiver
    cmp "$SCRATCH/sent" "$SCRATCH/received"
}

# The interface of hostI: the daemon's if it has one, else the kernel's.
interface_of() { if [[ -v daemons[$1] ]]; then echo ipoib0; else echo ib0; fi; }

# listen I GROUP...: the host joins the groups, and answers pings to them.
listen() {
    on "$1" sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0 net.ipv4.igmp_max_memberships=2000
    change_groups add "$1" "$(interface_of "$1")" "${@:2}"
}
stop_listening() { change_groups delete "$1" "$(interface_of "$1")" "${@:2}"; }

# change_groups add|delete I INTERFACE GROUP...
# An IPv6 group that is to be pinged needs a socket: with `autojoin`, Linux would answer from the
# group's own address. Solicited-node groups are never pinged.
change_groups() {
    local group holder lines=''
    for group in "${@:4}"; do
        holder=$SCRATCH/holder-$2-$group
        if [[ $group != *:* ]]; then
            lines+="address $1 $group/32 dev $3 autojoin"$'\n'
        elif [[ $group == ff02::1:ff* ]]; then
            lines+="address $1 $group/128 dev $3 autojoin"$'\n'
        elif [[ $1 == add ]]; then
            ip netns exec "host$2" socat -u "UDP6-RECV:9,reuseaddr,ipv6-join-group=[$group]:$3" /dev/null &
            echo $! >"$holder"
        else
            kill "$(<"$holder")"
        fi
    done
    ip -n "host$2" -batch - <<<"$lines"
}

# group_answers I GROUP: another host answers a ping to the group.
group_answers() { reaches "$1" "$2" -L -I "$(interface_of "$1")"; }
wait_group_answers() { wait_for 30 group_answers "$@"; }

# hold I NAME GROUP [OPTION...]: `ipoibd join` in the background, as $!, with its events in NAME.log.
hold() { "$IPOIBD" join --socket "$(socket_of "$1")" "${@:3}" &>"$SCRATCH/$2.log" & }

# wait_event NAME REGEX
wait_event() { wait_for 30 grep -Eqs -- "$2" "$SCRATCH/$1.log"; }
