//! The TAP device: its descriptors, and one ioctl for each method.

#![allow(unsafe_code)]

mod bpf;
mod drops;
mod layout;
mod steering;

use std::fs::OpenOptions;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use libc::{c_int, c_short, c_uint, c_ulong};
use offload::VnetHeader;
use rustix::io::Errno;
use wire::Mac;

pub(crate) use drops::KernelDrops;
use layout::Layout;
use steering::{HostMac, Steering};

/// The most queues that one reader has.
pub(crate) const MOST_LANES: usize = Layout::WIDE.lanes() as usize;

const TUN_DEVICE: &str = "/dev/net/tun";
/// A full queue then stops its senders, where it would drop. Kernels before 7.3 ignore the flag.
const IFF_BACKPRESSURE: c_int = 0x80;
const TCP_OFFLOADS: c_uint =
    libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
const UDP_OFFLOADS: c_uint = libc::TUN_F_USO4 | libc::TUN_F_USO6;

/// Why a TAP cannot be opened.
#[derive(Debug, thiserror::Error)]
pub enum TapError {
    /// The kernel has no TAP support, or its device file is missing.
    #[error("{TUN_DEVICE} is missing")]
    NoDevice,
    /// The process lacks a privilege.
    #[error("not permitted to create a TAP device")]
    NotPermitted,
    /// Another process has the TAP open, or the interface is no TAP.
    #[error("the interface name is in use")]
    NameInUse,
    /// Any other refusal.
    #[error("cannot set up the TAP device: {0}")]
    System(io::Error),
}

impl TapError {
    /// What the operator can do about it.
    pub fn cure(&self) -> Option<&'static str> {
        match self {
            Self::NoDevice => Some("load the module with `modprobe tun`"),
            Self::NotPermitted => {
                Some("run as root, or with CAP_NET_ADMIN and access to /dev/net/tun")
            }
            Self::NameInUse => Some("choose another with --name"),
            Self::System(_) => None,
        }
    }
}

impl From<io::Error> for TapError {
    fn from(cause: io::Error) -> Self {
        match Errno::from_io_error(&cause) {
            Some(Errno::NOENT | Errno::NODEV) => Self::NoDevice,
            Some(Errno::PERM | Errno::ACCESS) => Self::NotPermitted,
            Some(Errno::BUSY | Errno::INVAL | Errno::EXIST) => Self::NameInUse,
            _ => Self::System(cause),
        }
    }
}

/// Which super-packets cross a TAP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offloads {
    /// None, and frames have no virtio-net header.
    Off,
    /// TCP's.
    Tcp,
    /// TCP's and UDP's, from Linux 6.2.
    TcpAndUdp,
}

/// The daemon's end of an Ethernet interface.
#[derive(Debug)]
pub struct Tap {
    /// The first queue also takes the writes and the ioctls.
    queues: Vec<OwnedFd>,
    lanes_per_reader: usize,
    host_mac: Mutex<Option<HostMac>>,
    offloads: Offloads,
    has_carrier_control: bool,
    /// The longest packet that may be merged from received ones.
    merge_limit: AtomicUsize,
    /// Its index in the daemon's network namespace, or 0.
    index: AtomicI32,
}

impl Tap {
    /// Loads the program that gives each flow its queue, which takes CAP_BPF only this once. If it
    /// fails, only one queue of each TAP is opened.
    pub fn prepare_steering() -> Result<(), &'static io::Error> {
        Steering::get().map(drop)
    }

    /// Creates an interface without carrier, or attaches to a persistent one. It has queues for
    /// each of `readers`, or one queue for `None`. A persistent interface that was made with one
    /// queue keeps that one.
    ///
    /// The kernel lets any number of programs attach to an interface of several queues, so the
    /// caller must know that nobody else has it open.
    pub fn open(name: &str, offload: bool, readers: Option<usize>) -> Result<Self, TapError> {
        let vnet_header = if offload { libc::IFF_VNET_HDR } else { 0 };
        let open = |is_multi_queue| {
            let fd = match (is_multi_queue, offload) {
                (true, _) => attach(name, vnet_header | libc::IFF_MULTI_QUEUE),
                (false, true) => attach(name, vnet_header),
                (false, false) => open_plain(name),
            }?;
            rustix::io::ioctl_fionbio(&fd, true)?;
            io::Result::Ok(fd)
        };
        let (fd, readers) = match open(readers.is_some()) {
            // The interface exists, and is of the other kind.
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => {
                (open(readers.is_none())?, None)
            }
            fd => (fd?, readers),
        };
        let mut tap = Self::from_fd(fd, Offloads::Off);
        if let (Some(readers), Ok(steering)) = (readers, Steering::get()) {
            let layout = Layout::for_workers(readers);
            tap.steer_by(steering.program(layout)).map_err(TapError::System)?;
            tap.lanes_per_reader = layout.lanes() as usize;
            for _ in 1..readers * tap.lanes_per_reader {
                tap.queues.push(open(true)?);
            }
        }
        tap.prepare(offload).map_err(TapError::System)
    }

    /// Takes over the [descriptors](Tap::descriptors) of an earlier owner that had so many `readers`,
    /// in whichever namespace the interface is, and turns its carrier off.
    pub fn from_queues(queues: Vec<OwnedFd>, readers: usize) -> io::Result<Self> {
        let mut queues = queues.into_iter();
        let mut tap = Self::from_fd(queues.next().ok_or(Errno::BADF)?, Offloads::Off);
        tap.queues.extend(queues);
        tap.lanes_per_reader = (tap.queues.len() / readers.max(1)).max(1);
        // The earlier program does not know the host's MAC, but stays if its layout is another.
        let layout = Layout::for_workers(readers);
        if let Ok(steering) = Steering::get()
            && tap.lanes_per_reader == layout.lanes() as usize
        {
            tap.steer_by(steering.program(layout))?;
        }
        // SAFETY: the request fills in an ifreq's flags, and any bits are a value of theirs.
        let flags = unsafe { tap.describe(libc::TUNGETIFF)?.ifr_ifru.ifru_flags };
        tap.prepare(c_int::from(flags) & libc::IFF_VNET_HDR != 0)
    }

    fn prepare(mut self, offload: bool) -> io::Result<Self> {
        match self.set_carrier(false) {
            Err(cause) if cause.kind() == io::ErrorKind::Unsupported => {
                self.has_carrier_control = false
            }
            outcome => outcome?,
        }
        if !offload {
            // An adopted interface still has its last owner's offloads.
            self.set_offloads(0)?;
        } else if self.set_offloads(TCP_OFFLOADS | UDP_OFFLOADS).is_ok() {
            self.offloads = Offloads::TcpAndUdp;
        } else {
            self.set_offloads(TCP_OFFLOADS)?;
            self.offloads = Offloads::Tcp;
        }
        Ok(self)
    }

    /// Treats any non-blocking descriptor that carries one frame a call as a TAP, such as one
    /// end of a socket pair.
    pub fn from_fd(fd: OwnedFd, offloads: Offloads) -> Self {
        Self {
            queues: vec![fd],
            lanes_per_reader: 1,
            host_mac: Mutex::default(),
            offloads,
            has_carrier_control: true,
            merge_limit: usize::MAX.into(),
            index: 0.into(),
        }
    }

    /// Gives the host's lanes to frames from `mac`. Any other frame is taken for a guest's.
    pub(crate) fn set_host_mac(&self, mac: Mac) {
        if self.lanes_per_reader > 1 {
            // The new one is counted before the old one goes, in case they are the same.
            *self.host_mac.lock().unwrap_or_else(PoisonError::into_inner) = HostMac::new(mac);
        }
    }

    fn steer_by(&self, program: &OwnedFd) -> io::Result<()> {
        let program = program.as_raw_fd();
        // SAFETY: the request reads one int, which outlives the call.
        check(unsafe { libc::ioctl(self.raw(), libc::TUNSETSTEERINGEBPF, &raw const program) })
    }

    fn raw(&self) -> c_int {
        self.as_fd().as_raw_fd()
    }

    /// Its queues, in their order.
    pub fn descriptors(&self) -> &[OwnedFd] {
        &self.queues
    }

    /// How many queues it has open.
    pub fn queues(&self) -> usize {
        self.queues.len()
    }

    /// How many readers the host spreads its flows over.
    pub fn readers(&self) -> usize {
        self.queues.len() / self.lanes_per_reader
    }

    /// One reader's queues. Each is readable while it has a frame.
    #[inline]
    pub(crate) fn lanes(&self, reader: usize) -> &[OwnedFd] {
        self.queues.chunks(self.lanes_per_reader).nth(reader).unwrap_or_default()
    }

    /// Which super-packets cross it.
    pub fn offloads(&self) -> Offloads {
        self.offloads
    }

    /// Tells the host whether the link works. Before Linux 5.0 this fails as
    /// [`Unsupported`](io::ErrorKind::Unsupported), and an open TAP always has carrier.
    pub fn set_carrier(&self, on: bool) -> io::Result<()> {
        let on = c_int::from(on);
        // SAFETY: the request reads one int, which outlives the call.
        match check(unsafe { libc::ioctl(self.raw(), libc::TUNSETCARRIER, &raw const on) }) {
            // The driver answers EINVAL to any request that it does not know.
            Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) => {
                Err(io::ErrorKind::Unsupported.into())
            }
            outcome => outcome,
        }
    }

    /// Whether [`Tap::set_carrier`] works.
    pub fn has_carrier_control(&self) -> bool {
        self.has_carrier_control
    }

    /// Whether the host wants received packets merged, as `ethtool -K NAME gro` sets it.
    pub fn wants_gro(&self) -> io::Result<bool> {
        const GET_GRO: u32 = 0x2b;
        // This is `struct ethtool_value`: the command, and the answer.
        let mut value = [GET_GRO, 0];
        // SAFETY: the command fills in those two words.
        unsafe { self.ethtool(&mut value) }.map(|()| value[1] != 0)
    }

    /// Limits the length of a packet that is merged from received ones. With 0, none is.
    pub fn set_merge_limit(&self, bytes: usize) {
        self.merge_limit.store(bytes, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn merge_limit(&self) -> usize {
        if self.offloads == Offloads::Off { 0 } else { self.merge_limit.load(Ordering::Relaxed) }
    }

    /// Says which index it has, or that it is not in this network namespace. Only with an index can
    /// its outgoing losses be counted as such.
    pub fn set_index(&self, index: Option<u32>) {
        self.index.store(index.map_or(0, u32::cast_signed), Ordering::Relaxed);
    }

    fn index(&self) -> Option<c_int> {
        Some(self.index.load(Ordering::Relaxed)).filter(|&index| index > 0)
    }

    /// Sets whether the interface outlives this descriptor.
    pub fn set_persistent(&self, on: bool) -> io::Result<()> {
        // SAFETY: the request takes its argument by value.
        check(unsafe { libc::ioctl(self.raw(), libc::TUNSETPERSIST, c_ulong::from(on)) })
    }

    fn set_offloads(&self, flags: c_uint) -> io::Result<()> {
        let flags = c_ulong::from(flags);
        // SAFETY: the request takes its argument by value.
        check(unsafe { libc::ioctl(self.raw(), libc::TUNSETOFFLOAD, flags) })
    }

    /// The interface's present name, in whichever namespace it is.
    pub fn name(&self) -> io::Result<String> {
        // SAFETY: the request fills in an ifreq.
        let name =
            unsafe { self.describe(libc::TUNGETIFF) }?.ifr_name.map(|byte| byte.to_ne_bytes()[0]);
        Ok(String::from_utf8_lossy(&name).split('\0').take(1).collect())
    }

    /// The interface's present MAC, in whichever namespace it is.
    pub fn mac(&self) -> io::Result<wire::Mac> {
        // SAFETY: the request fills in an ifreq's address, and any bits are a value of it.
        let address = unsafe { self.describe(libc::SIOCGIFHWADDR as _)?.ifr_ifru.ifru_hwaddr };
        Ok(wire::Mac(std::array::from_fn(|at| address.sa_data[at].to_ne_bytes()[0])))
    }

    /// # Safety
    ///
    /// `command` must be one that fills in an ifreq.
    unsafe fn describe(&self, command: libc::Ioctl) -> io::Result<libc::ifreq> {
        let mut request = interface_request("");
        // SAFETY: the request fills in one ifreq, which outlives the call.
        check(unsafe { libc::ioctl(self.raw(), command, &raw mut request) }).map(|()| request)
    }

    /// Sets the speed that `ethtool` shows and a bond or bridge weighs. It limits nothing.
    pub fn set_speed(&self, mbps: u32) -> io::Result<()> {
        // SAFETY: the command reads one `struct ethtool_cmd`.
        unsafe { self.ethtool(&mut EthtoolSettings::full_duplex(mbps)) }
    }

    /// # Safety
    ///
    /// `data` must start with a command's number, and be all that the command reads or writes.
    unsafe fn ethtool<T>(&self, data: &mut T) -> io::Result<()> {
        let mut request = interface_request(&self.name()?);
        request.ifr_ifru.ifru_data = std::ptr::from_mut(data).cast();
        let socket = UnixDatagram::unbound()?;
        // SAFETY: the request uses the ifreq and `data`, which both outlive the call.
        check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL, &raw mut request) })
    }

    /// Reads a virtio-net header and a frame, and returns the length of both.
    #[inline]
    pub(crate) fn read(&self, lane: &OwnedFd, buffer: &mut [u8]) -> Result<usize, Errno> {
        if self.offloads != Offloads::Off {
            return rustix::io::read(lane, buffer);
        }
        let (header, frame) = buffer.split_at_mut(VnetHeader::LEN);
        header.fill(0);
        Ok(VnetHeader::LEN + rustix::io::read(lane, frame)?)
    }

    /// Writes a virtio-net header and a frame.
    #[inline]
    pub(crate) fn write(&self, frame: &[u8]) -> Result<(), Errno> {
        let start = if self.offloads == Offloads::Off { VnetHeader::LEN } else { 0 };
        rustix::io::write(self, &frame[start..]).map(drop)
    }

    /// Writes one frame, from parts of which the first starts with a virtio-net header.
    #[inline]
    pub(crate) fn write_parts(&self, parts: &mut [IoSlice<'_>]) -> Result<(), Errno> {
        if self.offloads == Offloads::Off {
            parts[0].advance(VnetHeader::LEN);
        }
        rustix::io::writev(self, parts).map(drop)
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queues[0].as_fd()
    }
}

fn open_plain(name: &str) -> io::Result<OwnedFd> {
    let tap = tun_tap::Iface::without_packet_info(name, tun_tap::Mode::Tap)?;
    // SAFETY: `into_raw_fd` gives up the only ownership of an open descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(tap.into_raw_fd()) })
}

/// tun-tap cannot ask for the virtio-net header or for several queues, nor can they be added later.
fn attach(name: &str, flags: c_int) -> io::Result<OwnedFd> {
    let device = OpenOptions::new().read(true).write(true).open(TUN_DEVICE)?;
    let flags = flags | libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_NO_CARRIER | IFF_BACKPRESSURE;
    let mut request = interface_request(name);
    request.ifr_ifru.ifru_flags = c_short::try_from(flags).map_err(io::Error::other)?;
    // SAFETY: the request reads and may write one ifreq, which outlives the call.
    check(unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    Ok(device.into())
}

fn interface_request(name: &str) -> libc::ifreq {
    // SAFETY: an ifreq holds integers and raw pointers, for which zero is a value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = libc::c_char::from_ne_bytes([byte]);
    }
    request
}

fn check(outcome: c_int) -> io::Result<()> {
    if outcome < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// `struct ethtool_cmd`, with only the fields that we set spelled out.
#[repr(C)]
#[derive(Default)]
struct EthtoolSettings {
    command: u32,
    link_modes: [u32; 2],
    speed_low: u16,
    duplex: u8,
    port: u8,
    phy_and_coalescing: [u32; 3],
    speed_high: u16,
    mdix: [u8; 2],
    partner_and_reserved: [u32; 3],
}
const _: () = assert!(size_of::<EthtoolSettings>() == 44);

impl EthtoolSettings {
    const SET_SETTINGS: u32 = 2;
    const FULL_DUPLEX: u8 = 1;
    const OTHER_PORT: u8 = 0xff;

    fn full_duplex(mbps: u32) -> Self {
        let [a, b, c, d] = mbps.to_be_bytes();
        Self {
            command: Self::SET_SETTINGS,
            speed_low: u16::from_be_bytes([c, d]),
            speed_high: u16::from_be_bytes([a, b]),
            duplex: Self::FULL_DUPLEX,
            port: Self::OTHER_PORT,
            ..Self::default()
        }
    }
}
