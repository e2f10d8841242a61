#!/bin/bash
# The fabric conformance suite, on libibverbs, libibumad and OpenSM.
# Usage: iblab run conformance.sh [PART_OF_A_CASE_NAME]
set -euo pipefail
# shellcheck source=tests/lab/guest/lib.sh
source "$IBLAB_LIB"

# The subnet that fabric_conformance::Rig describes. Side A is vib1, and side B is vib2.
rmmod ib_ipoib
hca_mtu 2 2048
sm_partitions <<END
Default=0x7fff,ipoib:ALL=full;
Jumbo=0x0001,ipoib,mtu=5,Q_Key=0x1234:ALL=full;
BothLimited=0x0002:ALL=limited;
BLimited=0x0003:$(port_guid 1)=full,$(port_guid 2)=limited;
OnlyA=0x0004,ipoib:$(port_guid 1)=full;
END
fabric_up

suite=${CARGO_TARGET_DIR:-target}/debug/verbs-conformance
"$suite" "$@"

# hfi1 leaves a QP's completions in the CQ, where the others delete them.
if (($# == 0)); then
    queues_as_on 2 hfi1
    wait_active 2
    "$suite" srq
fi
