//! A UD QP's number and state.

#![allow(unsafe_code)]

use std::mem;

use fabric::raw::{QpState, Transition};
use fabric::{Error, Result};
use rdma_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state};
use wire::{QKey, Qpn};

use crate::attributes;
use crate::context::Owned;
use crate::errors::{check, failed};

/// It must be dropped before the objects that it was made from.
pub struct Qp {
    raw: Owned<sys::ibv_qp>,
    port: u8,
}

impl Qp {
    pub fn new(raw: Owned<sys::ibv_qp>, port: u8) -> Self {
        Self { raw, port }
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_qp {
        self.raw.as_ptr()
    }

    pub fn port(&self) -> u8 {
        self.port
    }

    pub fn qpn(&self) -> Qpn {
        // SAFETY: the QP is alive, and its number never changes.
        Qpn(unsafe { (*self.as_ptr()).qp_num })
    }

    pub fn state(&self) -> Result<QpState> {
        // SAFETY: both structures hold only integers and raw pointers.
        let (mut now, mut initial): (sys::ibv_qp_attr, _) = unsafe { mem::zeroed() };
        let mask = Mask::IBV_QP_STATE.0.cast_signed();
        // SAFETY: the QP is alive, and both structures are writable.
        check(unsafe { sys::ibv_query_qp(self.as_ptr(), &raw mut now, mask, &raw mut initial) })
            .map_err(failed("query the QP"))?;
        Ok(attributes::qp_state(now.qp_state))
    }

    pub fn modify(&self, transition: Transition) -> Result<()> {
        if matches!(transition, Transition::Resume { .. }) {
            // Drivers modify from the state that they last saw, but the adapter enters SQE without
            // telling them. A query brings them up to date.
            self.state()?;
        }
        let (mut attributes, mask) = self.describe(transition);
        let qkey = QKey(attributes.qkey);
        // SAFETY: the QP is alive, and the attributes are initialised.
        check(unsafe {
            sys::ibv_modify_qp(self.as_ptr(), &raw mut attributes, mask.0.cast_signed())
        })
        .map_err(|cause| match cause.raw_os_error() {
            Some(libc::EPERM) if qkey.is_controlled() => Error::ControlledQKey(qkey),
            _ => failed("change the QP's state")(cause),
        })
    }

    /// The arguments of `ibv_modify_qp`.
    fn describe(&self, transition: Transition) -> (sys::ibv_qp_attr, Mask) {
        // SAFETY: the structure holds only integers.
        let mut attributes: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        let (state, mask) = match transition {
            Transition::Reset => (ibv_qp_state::IBV_QPS_RESET, Mask(0)),
            Transition::Init { pkey_index, qkey } => {
                attributes.pkey_index = pkey_index;
                attributes.port_num = self.port;
                attributes.qkey = qkey.0;
                let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
                (ibv_qp_state::IBV_QPS_INIT, mask)
            }
            Transition::Rtr => (ibv_qp_state::IBV_QPS_RTR, Mask(0)),
            Transition::Rts => (ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN),
            Transition::Resume { qkey } => {
                attributes.qkey = qkey.0;
                (ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_QKEY)
            }
            Transition::Error => (ibv_qp_state::IBV_QPS_ERR, Mask(0)),
        };
        attributes.qp_state = state;
        (attributes, mask | Mask::IBV_QP_STATE)
    }
}
