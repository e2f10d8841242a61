//! A control socket whose calls the test answers, and ways to run the binary.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use ipoibd::control::server::{Listener, serve};
use ipoibd::control::{Call, ClientId, EventSink, GroupRecord, JoinSpec};
use ipoibd::report::{InterfaceStatus, LinkState, Status};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Builder;
use tokio::sync::mpsc;
use wire::sa::{McMemberRecord, Message};
use wire::{Guid, Lid, Mac, PKey, QKey, Qpn, Rate};

pub const DEADLINE: Duration = Duration::from_secs(60);

pub struct Mock {
    pub socket: PathBuf,
    pub metrics: SocketAddr,
    pub directory: TempDir,
    calls: mpsc::Receiver<Call>,
}

impl Mock {
    pub fn start() -> Self {
        Self::start_in(TempDir::new().unwrap())
    }

    pub fn start_in(directory: TempDir) -> Self {
        // Some tests hold both ends of hundreds of connections.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let socket = directory.path().join("control.sock");
        let listener = Listener::bind(&socket, None).unwrap();
        let http = TcpListener::bind("127.0.0.1:0").unwrap();
        let metrics = http.local_addr().unwrap();
        let (sender, calls) = mpsc::channel(16);
        std::thread::spawn(move || {
            Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let scrapes = ipoibd::metrics::serve(http, sender.clone());
                tokio::try_join!(serve(listener, sender), scrapes).unwrap();
            });
        });
        Self { socket, metrics, directory, calls }
    }

    pub fn next_call(&mut self) -> Call {
        within_deadline(self.calls.recv()).unwrap()
    }

    pub fn answer_status(&mut self, interfaces: Vec<InterfaceStatus>) {
        let Call::Status(reply) = self.next_call() else { panic!("not a status call") };
        reply.send(Status { interfaces }).unwrap();
    }

    pub fn accept_join(&mut self) -> Joined {
        let Call::Join { client, pid, spec, reply, events, .. } = self.next_call() else {
            panic!("not a join")
        };
        reply.send(Ok(())).unwrap();
        Joined { client, pid, spec, events }
    }

    pub fn expect_closed(&mut self, expected: ClientId) {
        let call = self.next_call();
        assert!(matches!(call, Call::Closed(client) if client == expected), "{call:?}");
    }

    /// Starts a command that talks to this socket.
    pub fn spawn(&self, words: &str) -> Child {
        ipoibd(words).arg("--socket").arg(&self.socket).spawn().unwrap()
    }

    pub fn connect(&self) -> Peer {
        let stream = UnixStream::connect(&self.socket).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        Peer(BufReader::new(stream))
    }
}

pub struct Joined {
    pub client: ClientId,
    pub pid: Option<u32>,
    pub spec: JoinSpec,
    pub events: EventSink,
}

/// Another program on the socket.
pub struct Peer(pub BufReader<UnixStream>);

impl Peer {
    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub fn send(&mut self, mut request: Value) {
        request["version"] = 1.into();
        self.write(format!("{request}\n"));
    }

    pub fn receive(&mut self) -> Value {
        serde_json::from_str(&read_line(&mut self.0)).unwrap()
    }
}

#[track_caller]
pub fn within_deadline<T>(event: impl Future<Output = T>) -> T {
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(DEADLINE, event).await }).expect("nothing came")
}

pub fn read_line(from: &mut impl BufRead) -> String {
    from.lines().next().expect("the stream ended").unwrap()
}

pub fn ipoibd(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ipoibd"));
    command.args(words.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// The standard output of a command that succeeds.
#[track_caller]
pub fn success(child: Child) -> String {
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    assert!(status.success(), "{status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// The standard error of a command that exits with 1.
#[track_caller]
pub fn failure(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

pub fn interface_up(name: &str) -> InterfaceStatus {
    InterfaceStatus {
        name: name.into(),
        state: LinkState::Up,
        ifindex: Some(7),
        device: Some("mlx5_0".into()),
        port: Some(1),
        guid: Some(Guid(0x0002_c903_00a1_b2c3)),
        mac: Some(Mac([2, 0, 0, 0xa1, 0xb2, 0xc3])),
        qpn: Some(Qpn(0x48)),
        gid: "fe80::2:c903:a1:b2c3".parse().ok(),
        lid: Some(Lid(12)),
        sm_lid: Some(Lid(1)),
        pkey: Some(PKey::DEFAULT),
        qkey: Some(QKey(0x0b1b)),
        mtu: Some(2044),
        sl: Some(0),
        rate: Some(Rate(3)),
        offload: true,
        sm_reachable: Some(true),
        source: Some("flags".into()),
        ..Default::default()
    }
}

pub fn interface_down(name: &str, reason: &str) -> InterfaceStatus {
    InterfaceStatus { name: name.into(), reason: Some(reason.into()), ..Default::default() }
}

/// The broadcast group's record, as OpenSM sent it.
pub fn broadcast_record() -> GroupRecord {
    let packets = vectors::capture("join-broadcast");
    let mut messages = packets.iter().filter_map(|packet| Message::parse(&packet.payload).ok());
    let reply = messages.find(|message| message.header.method.is_response()).unwrap();
    McMemberRecord::parse(reply.data).unwrap().into()
}
