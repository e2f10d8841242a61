//! A QP's state machine, and its keys.

use fabric::Result;
use fabric::raw::{QpState, Transition};
use wire::QKey;

use crate::support::invalid;

pub(crate) const PKEY_TABLE_LEN: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct QpContext {
    pub state: QpState,
    pub qkey: QKey,
    pub pkey_index: u16,
}

impl QpContext {
    pub const RESET: Self = Self { state: QpState::Reset, qkey: QKey(0), pkey_index: 0 };

    pub fn modify(&mut self, transition: Transition) -> Result<()> {
        use QpState::{Error, Init, Reset, Rtr, Rts, SendError};
        self.state = match (self.state, transition) {
            (_, Transition::Reset) => Reset,
            (Reset | Init, Transition::Init { pkey_index, qkey })
                if usize::from(pkey_index) < PKEY_TABLE_LEN =>
            {
                self.pkey_index = pkey_index;
                self.qkey = qkey;
                Init
            }
            (Init, Transition::Rtr) => Rtr,
            (Rtr, Transition::Rts) => Rts,
            (Rts | SendError, Transition::Resume { qkey }) => {
                self.qkey = qkey;
                Rts
            }
            (Init | Rtr | Rts | SendError | Error, Transition::Error) => Error,
            _ => return Err(invalid("change the QP's state")),
        };
        Ok(())
    }

    pub fn can_receive(&self) -> bool {
        matches!(self.state, QpState::Rtr | QpState::Rts | QpState::SendError)
    }

    pub fn can_fail(&self) -> bool {
        !matches!(self.state, QpState::Reset | QpState::Error)
    }
}
