//! The kernel's tracking of an RDMA device's resources (`rdma/rdma_netlink.h`).

use rustix::net::netlink::RDMA;
use wire::Qpn;

use crate::channel::Channel;
use crate::error::Failure;
use crate::message::{Attributes, Request};
use crate::{Error, Result};

/// The client `RDMA_NL_NLDEV`, in the upper bits of a message's type.
const NLDEV: u16 = 5 << 10;
const CMD_GET: u16 = 1;
const CMD_RES_QP_GET: u16 = 10;
const CMD_RES_PD_GET: u16 = 14;
const ATTR_DEV_INDEX: u16 = 1;
const ATTR_DEV_NAME: u16 = 2;
const ATTR_RES_QP: u16 = 19;
const ATTR_RES_LQPN: u16 = 21;
const ATTR_RES_TYPE: u16 = 26;
const ATTR_RES_STATE: u16 = 27;
const ATTR_RES_KERN_NAME: u16 = 29;
const ATTR_RES_USECNT: u16 = 38;
const ATTR_RES_PD: u16 = 46;
const QPT_UD: u8 = 4;
const QPS_RESET: u8 = 0;

/// One RDMA device, under whichever name it comes to have.
#[derive(Debug)]
pub struct RdmaDevice {
    channel: Channel,
    index: u32,
}

impl RdmaDevice {
    /// Finds the device that has this name now. Opening the socket loads `ib_core`.
    pub fn open(name: &str) -> Result<Option<Self>> {
        let failed = || Error::during("list the RDMA devices");
        let mut channel = Channel::open(Some(RDMA)).map_err(Error::during("open RDMA netlink"))?;
        let indices = channel.dump(Request::new(NLDEV | CMD_GET, ()), |message| {
            let ((), attributes) = message.split()?;
            attributes
                .get(ATTR_DEV_INDEX)
                .filter(|_| attributes.text(ATTR_DEV_NAME).as_deref() == Some(name))
        });
        Ok(indices.map_err(failed())?.pop().map(|index| Self { channel, index }))
    }

    /// For each protection domain of a kernel module, oldest first, how many objects it has.
    pub fn domains_of(&mut self, module: &str) -> Result<Vec<u64>> {
        let found =
            self.resources((CMD_RES_PD_GET, ATTR_RES_PD), module, |pd| pd.get(ATTR_RES_USECNT));
        found.map_err(Error::during("list the adapter's protection domains"))
    }

    /// The UD queue pairs of a kernel module, and whether each is in use. The kernel asks the
    /// adapter about every queue pair of every program for this.
    pub fn queue_pairs_of(&mut self, module: &str) -> Result<Vec<(Qpn, bool)>> {
        let found = self.resources((CMD_RES_QP_GET, ATTR_RES_QP), module, |qp| {
            (qp.get(ATTR_RES_TYPE) == Some(QPT_UD)).then_some(())?;
            Some((Qpn(qp.get(ATTR_RES_LQPN)?), qp.get(ATTR_RES_STATE) != Some(QPS_RESET)))
        });
        found.map_err(Error::during("list the adapter's queue pairs"))
    }

    fn resources<T>(
        &mut self,
        (command, table): (u16, u16),
        module: &str,
        parse: impl Fn(Attributes<'_>) -> Option<T>,
    ) -> std::result::Result<Vec<T>, Failure> {
        let request = Request::new(NLDEV | command, ()).with(ATTR_DEV_INDEX, &self.index);
        let parts = self.channel.dump(request, |message| {
            let ((), attributes) = message.split()?;
            let is_its =
                |entry: &Attributes<'_>| entry.text(ATTR_RES_KERN_NAME).as_deref() == Some(module);
            Some(
                attributes
                    .nested(table)
                    .items()
                    .filter(is_its)
                    .filter_map(&parse)
                    .collect::<Vec<_>>(),
            )
        });
        Ok(parts?.into_iter().flatten().collect())
    }
}
