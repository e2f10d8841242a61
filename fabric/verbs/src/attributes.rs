//! Conversions between the values of libibverbs and those of [`fabric`].

use fabric::raw::{Completion, CompletionStatus, QpState};
use fabric::{PortInfo, PortState};
use rdma_sys::{self as sys, ibv_port_state, ibv_qp_state, ibv_wc_status};
use wire::{AddressVector, Gid, Lid, Mtu, PKey, Qpn};

/// `IBV_QPF_GRH_REQUIRED`, a macro that the bindings lack.
const GRH_REQUIRED: u8 = 1;

pub fn port_info(port: &sys::ibv_port_attr, gid: Gid, pkeys: Vec<PKey>, mbps: u32) -> PortInfo {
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
        max_mtu: mtu(port.max_mtu),
        active_mtu: mtu(port.active_mtu),
        mbps,
        grh_required: port.flags & GRH_REQUIRED != 0,
        pkeys,
    }
}

/// Verbs has no code above that of 4096 bytes, whatever the link can carry.
fn mtu(code: sys::ibv_mtu::Type) -> Mtu {
    u8::try_from(code).map_or(Mtu::B4096, Mtu).clamped()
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
        qpn: Qpn(entry.qp_num),
        len: entry.byte_len,
        source_qpn: Qpn(entry.src_qp),
        source_lid: Lid(entry.slid),
        has_grh: entry.wc_flags & sys::ibv_wc_flags::IBV_WC_GRH.0 != 0,
        checksums_hold: entry.wc_flags & sys::ibv_wc_flags::IBV_WC_IP_CSUM_OK.0 != 0,
    }
}
