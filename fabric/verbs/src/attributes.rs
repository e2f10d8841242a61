//! Conversions between the values of libibverbs and those of [`fabric`].

use fabric::raw::{Completion, CompletionStatus, QpState};
use fabric::{PortInfo, PortState};
use rdma_sys::{self as sys, ibv_port_state, ibv_qp_state, ibv_wc_status};
use wire::{AddressVector, Gid, Lid, Mtu, PKey, Qpn};

/// `IBV_QPF_GRH_REQUIRED`, a macro that the bindings lack.
const GRH_REQUIRED: u8 = 1;

pub fn port_info(port: &sys::ibv_port_attr, gid: Gid, pkeys: Vec<PKey>) -> PortInfo {
    PortInfo {
        state: match port.state {
            ibv_port_state::IBV_PORT_INIT => PortState::Init,
            ibv_port_state::IBV_PORT_ARMED => PortState::Armed,
            ibv_port_state::IBV_PORT_ACTIVE | ibv_port_state::IBV_PORT_ACTIVE_DEFER => {
                PortState::Active
            }
            _ => PortState::Down,
        },
        gid,
        lid: Lid(port.lid),
        lmc: port.lmc,
        sm_lid: Lid(port.sm_lid),
        sm_sl: port.sm_sl,
        max_mtu: Mtu(port.max_mtu as u8),
        active_mtu: Mtu(port.active_mtu as u8),
        mbps: link_mbps(port.active_width, port.active_speed),
        grh_required: port.flags & GRH_REQUIRED != 0,
        pkeys,
    }
}

/// Each code has one bit set, whose position indexes a table.
fn link_mbps(width: u8, speed: u8) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    // SDR, DDR, QDR, FDR10, FDR, EDR, HDR and NDR.
    const LANE_MBPS: [u32; 8] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let look_up =
        |table: &[u32], code: u8| *table.get(code.trailing_zeros() as usize).unwrap_or(&0);
    look_up(&LANES, width) * look_up(&LANE_MBPS, speed)
}

pub fn qp_state(state: ibv_qp_state::Type) -> QpState {
    match state {
        ibv_qp_state::IBV_QPS_RESET => QpState::Reset,
        ibv_qp_state::IBV_QPS_INIT => QpState::Init,
        ibv_qp_state::IBV_QPS_RTR => QpState::Rtr,
        ibv_qp_state::IBV_QPS_RTS => QpState::Rts,
        ibv_qp_state::IBV_QPS_SQE => QpState::SendError,
        _ => QpState::Error,
    }
}

pub fn address(vector: &AddressVector, port: u8) -> sys::ibv_ah_attr {
    let route = vector.global.unwrap_or_default();
    sys::ibv_ah_attr {
        grh: sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: route.dgid.0 },
            flow_label: route.flow_label,
            sgid_index: 0,
            hop_limit: route.hop_limit,
            traffic_class: route.tclass,
        },
        dlid: vector.dlid.0,
        sl: vector.sl,
        src_path_bits: vector.source_path_bits,
        static_rate: vector.rate.0,
        is_global: vector.global.is_some().into(),
        port_num: port,
    }
}

pub fn completion(entry: &sys::ibv_wc) -> Completion {
    Completion {
        id: entry.wr_id,
        status: match entry.status {
            ibv_wc_status::IBV_WC_SUCCESS => CompletionStatus::Success,
            ibv_wc_status::IBV_WC_WR_FLUSH_ERR => CompletionStatus::Flushed,
            ibv_wc_status::IBV_WC_LOC_LEN_ERR => CompletionStatus::LengthError,
            ibv_wc_status::IBV_WC_LOC_PROT_ERR => CompletionStatus::ProtectionError,
            other => CompletionStatus::Other(other),
        },
        len: entry.byte_len,
        source_qpn: Qpn(entry.src_qp),
        source_lid: Lid(entry.slid),
        has_grh: entry.wc_flags & sys::ibv_wc_flags::IBV_WC_GRH.0 != 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_speeds_are_those_that_ibstat_prints() {
        assert_eq!(link_mbps(1, 1), 2_500); // 1X SDR
        assert_eq!(link_mbps(2, 16), 56_000); // 4X FDR
        assert_eq!(link_mbps(16, 64), 100_000); // 2X HDR
        assert_eq!(link_mbps(2, 128), 400_000); // 4X NDR
    }

    #[test]
    fn an_unknown_width_or_speed_gives_zero() {
        assert_eq!([link_mbps(0, 1), link_mbps(32, 1), link_mbps(2, 0)], [0; 3]);
    }
}
