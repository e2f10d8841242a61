//! The kernel's tracking of an RDMA device's resources (`rdma/rdma_netlink.h`).

use std::net::IpAddr;

use rustix::net::netlink::RDMA;
use wire::Qpn;

use crate::channel::Channel;
use crate::error::Failure;
use crate::message::{Attributes, Request, short};
use crate::{Error, Result};

/// The client `RDMA_NL_NLDEV`, in the upper bits of a message's type.
const NLDEV: u16 = 5 << 10;
const CMD_GET: u16 = 1;
const CMD_RES_QP_GET: u16 = 10;
const CMD_RES_CM_ID_GET: u16 = 11;
const CMD_RES_PD_GET: u16 = 14;
const ATTR_DEV_INDEX: u16 = 1;
const ATTR_DEV_NAME: u16 = 2;
const ATTR_PORT_INDEX: u16 = 3;
const ATTR_RES_QP: u16 = 19;
const ATTR_RES_LQPN: u16 = 21;
const ATTR_RES_TYPE: u16 = 26;
const ATTR_RES_STATE: u16 = 27;
const ATTR_RES_PID: u16 = 28;
const ATTR_RES_KERN_NAME: u16 = 29;
const ATTR_RES_CM_ID: u16 = 30;
const ATTR_RES_SRC_ADDR: u16 = 33;
const ATTR_RES_USECNT: u16 = 38;
const ATTR_RES_PD: u16 = 46;
const AF_INET: u16 = short(libc::AF_INET);
const AF_INET6: u16 = short(libc::AF_INET6);
const QPT_UD: u8 = 4;
const QPS_RESET: u8 = 0;

/// An id of `rdma_cm` that has an IP address. One that has a GID instead needs no IP interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CmId {
    /// The kernel module that has it.
    pub module: Option<String>,
    /// Or else the process.
    pub pid: Option<u32>,
    /// A listener on every address has no port, and the unspecified address.
    pub port: Option<u32>,
    /// The address that it is bound to.
    pub source: IpAddr,
}

impl CmId {
    fn parse(entry: Attributes<'_>) -> Option<Self> {
        // It is a `struct sockaddr_storage`, where IPv6 has a flow label before the address.
        let (family, rest) = entry.bytes(ATTR_RES_SRC_ADDR)?.split_first_chunk()?;
        let source = match u16::from_ne_bytes(*family) {
            AF_INET => IpAddr::from(*rest.get(2..)?.first_chunk::<4>()?),
            AF_INET6 => IpAddr::from(*rest.get(6..)?.first_chunk::<16>()?),
            _ => return None,
        };
        Some(Self {
            module: entry.text(ATTR_RES_KERN_NAME),
            pid: entry.get(ATTR_RES_PID),
            port: entry.get(ATTR_PORT_INDEX),
            source: source.to_canonical(),
        })
    }
}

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
        let found = self
            .resources((CMD_RES_PD_GET, ATTR_RES_PD), Some(module), |pd| pd.get(ATTR_RES_USECNT));
        found.map_err(Error::during("list the adapter's protection domains"))
    }

    /// The UD queue pairs of a kernel module, and whether each is in use. The kernel asks the
    /// adapter about every queue pair of every program for this.
    pub fn queue_pairs_of(&mut self, module: &str) -> Result<Vec<(Qpn, bool)>> {
        let found = self.resources((CMD_RES_QP_GET, ATTR_RES_QP), Some(module), |qp| {
            (qp.get(ATTR_RES_TYPE) == Some(QPT_UD)).then_some(())?;
            Some((Qpn(qp.get(ATTR_RES_LQPN)?), qp.get(ATTR_RES_STATE) != Some(QPS_RESET)))
        });
        found.map_err(Error::during("list the adapter's queue pairs"))
    }

    /// The ids of `rdma_cm`. Those of the kernel, and of another PID namespace's processes, are listed
    /// only for a process in the host's own.
    pub fn cm_ids(&mut self) -> Result<Vec<CmId>> {
        let found = self.resources((CMD_RES_CM_ID_GET, ATTR_RES_CM_ID), None, CmId::parse);
        found.map_err(Error::during("list the users of rdma_cm"))
    }

    fn resources<T>(
        &mut self,
        (command, table): (u16, u16),
        module: Option<&str>,
        parse: impl Fn(Attributes<'_>) -> Option<T>,
    ) -> std::result::Result<Vec<T>, Failure> {
        let request = Request::new(NLDEV | command, ()).with(ATTR_DEV_INDEX, &self.index);
        let parts = self.channel.dump(request, |message| {
            let ((), attributes) = message.split()?;
            let is_its = |entry: &Attributes<'_>| {
                module.is_none() || entry.text(ATTR_RES_KERN_NAME).as_deref() == module
            };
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
