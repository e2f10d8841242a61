//! Several packet threads on one QP, and the thread that makes the calls which sleep.

use std::collections::BTreeSet;
use std::fs;
use std::net::UdpSocket;
use std::time::Duration;

use fabric_soft::Subnet;
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;

use crate::support::*;

/// One number in `file`, for each thread of this process whose name starts with `name`.
fn of_threads(name: &str, file: &str, field: usize) -> Vec<u64> {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path());
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let named = threads.filter(|thread| read(thread.join("comm")).starts_with(name));
    let number = |text: String| text.split_whitespace().nth(field)?.parse().ok();
    named.filter_map(|thread| number(read(thread.join(file)))).collect()
}

/// How often each packet thread has been given a processor.
fn wake_ups() -> Vec<u64> {
    of_threads("packets", "schedstat", 2)
}

/// How many of the workers can send. In a user namespace the kernel may refuse the steering program.
fn senders(workers: usize) -> Option<usize> {
    let is_steered = datapath::Tap::prepare_steering().is_ok();
    let is_root = fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295");
    assert!(is_steered || !is_root, "{:?}", datapath::Tap::prepare_steering());
    Some(if is_steered { workers } else { 1 })
}

#[test]
fn no_flow_is_reordered_although_some_of_its_datagrams_are_fragmented() {
    const SIZES: [usize; 6] = [100, 5000, 100, 2017, 2000, 9000];
    // The most workers have fewer lanes each.
    for (workers, is_guest) in [(1, false), (4, false), (32, false), (4, true), (32, true)] {
        let [a, b] = hosts_with(&Subnet::default(), |host| host.settings().workers = workers);
        assert_eq!(a.status().tap_queues, senders(workers));
        await_traffic(&a, &b);
        let addresses = ["10.77.9.1", "fd77::9:1"].map(ip);
        let guest = is_guest.then(|| crate::guests::macvlan_guest(&a, &addresses));
        let sender: &Namespace = guest.as_ref().unwrap_or(&a);
        let [ipv4, ipv6] = if is_guest { addresses } else { [a.ipv4, a.ipv6] };
        for (near, far) in [(ipv4, b.ipv4), (ipv6, b.ipv6)].repeat(8) {
            let (near, far) = (sender.udp(near), b.udp(far));
            near.connect(far.local_addr().unwrap()).unwrap();
            far.set_nonblocking(false).unwrap();
            far.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
            // The neighbours are resolved first.
            near.send(b"").unwrap();
            far.recv(&mut []).unwrap();
            // With the send queue full, the flow's frames wait in the TAP side by side.
            let (filler, stalls) = (a.udp(a.ipv4), a.count("tx_stalls"));
            a.adapter.hold_sends();
            wait_for("the send queue to fill", || {
                (0..50).for_each(|_| drop(filler.send_to(b"", (b.ipv4, 9))));
                a.count("tx_stalls") > stalls
            });
            let sizes = SIZES.repeat(3);
            sizes.iter().for_each(|&size| assert_eq!(near.send(&vec![0; size]).unwrap(), size));
            a.adapter.release_sends();
            let arrived: Vec<_> = sizes.iter().map(|_| far.recv(&mut [0; 9000]).unwrap()).collect();
            assert_eq!(arrived, sizes, "{workers} workers, from {:?}", near.local_addr());
        }
    }
}

#[test]
fn no_flow_is_reordered_although_replies_begin_in_its_midst() {
    const FLOWS: usize = 16;
    const BURST: u32 = 25;
    let [a, b] = hosts_with(&Subnet::default(), |host| host.settings().workers = 4);
    // Only so many frames can wait for a path.
    await_traffic(&a, &b);
    let flows: [_; FLOWS] = std::array::from_fn(|flow| {
        let (near, far) = if flow % 2 == 0 { (a.ipv4, b.ipv4) } else { (a.ipv6, b.ipv6) };
        let (near, far) = (a.udp(near), b.udp(far));
        near.connect(far.local_addr().unwrap()).unwrap();
        far.connect(near.local_addr().unwrap()).unwrap();
        far.set_nonblocking(false).unwrap();
        far.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        (near, far)
    });
    let next = |socket: &UdpSocket| {
        let mut number = [0; 4];
        socket.recv(&mut number).unwrap();
        u32::from_be_bytes(number)
    };
    for round in 0..40 {
        let numbers = round * BURST..(round + 1) * BURST;
        for number in numbers.clone() {
            for (flow, (near, far)) in (0..).zip(&flows) {
                near.send(&number.to_be_bytes()).unwrap();
                if round > flow && number % BURST == 0 {
                    far.send(b"reply").unwrap();
                }
            }
        }
        for (_, far) in &flows {
            numbers.clone().for_each(|number| assert_eq!(next(far), number));
        }
    }
}

#[test]
fn every_worker_carries_streams_on_the_one_qp() {
    alone(|| {
        let [a, b] = hosts_with(&Subnet::default(), |host| host.settings().workers = 4);
        let before = wake_ups();
        // The chance that 64 streams all miss some worker is below one in a million.
        for _ in 0..64 {
            Connection::open(&a, &b, b.ipv4).exchange(100_000);
        }
        let moved =
            wake_ups().iter().zip(before).filter(|&(after, before)| *after > before).count();
        assert_eq!((moved, a.adapter.live_qps(), a.status().tap_queues), (8, 1, senders(4)));
    });
}

#[test]
fn a_tap_of_one_queue_is_adopted_whole_and_status_says_what_that_limits() {
    let [mut a, b] = hosts_with(&Subnet::default(), |host| {
        (host.settings().workers, host.settings().persist) = (1, true);
    });
    a.stop();
    a.ip("link delete ipoib0");
    a.ip("tuntap add ipoib0 mode tap");
    a.ip("link set ipoib0 alias ipoibd");
    a.start();
    a.await_up();
    await_traffic(&a, &b);
    let (index, connection) = (a.index(), Connection::open(&a, &b, b.ipv4));
    a.stop();
    a.settings().workers = 4;
    a.start();
    a.await_up();
    connection.exchange(1_000_000);
    let status = a.status();
    assert_eq!((a.index(), status.workers, status.tap_queues), (index, Some(4), Some(1)));
    assert!(status.problems[0].cause.contains("one worker does all the sending"), "{status:?}");
}

#[test]
fn a_tap_of_several_queues_serves_any_number_of_workers_but_only_one_daemon() {
    let subnet = Subnet::default();
    let [mut a, b] = hosts_with(&subnet, |host| {
        (host.settings().workers, host.settings().persist) = (2, true);
    });
    let (index, connection) = (a.index(), Connection::open(&a, &b, b.ipv4));
    for (workers, offload) in [(4, false), (1, true), (2, true)] {
        a.stop();
        (a.settings().workers, a.settings().offload) = (workers, offload);
        a.start();
        a.await_up();
        connection.exchange(1_000_000);
        assert_eq!((a.index(), a.status().tap_queues), (index, senders(workers)));
    }

    let (mut rival, namespace) = (Host::new(&subnet, 3), Namespace::clone(&a));
    rival.settings().workers = 2;
    let fabric = std::sync::Arc::new(rival.adapter.host());
    let started =
        ipoibd::daemon::Embedded::start(fabric, rival.config.clone(), move || namespace.enter());
    assert!(format!("{:#}", started.err().unwrap()).contains("name is in use"));
    connection.exchange(1000);
}

#[test]
fn the_rings_have_the_sizes_that_the_settings_give() {
    let [a, b] = hosts_with(&Subnet::default(), |host| {
        (host.settings().rx_buffers, host.settings().tx_buffers) = (Some(100), Some(256));
    });
    Connection::open(&a, &b, b.ipv4).exchange(2_000_000);
    let status = a.status();
    assert_eq!((status.rx_buffers, status.tx_buffers), (Some(100), Some(256)));
    wait_for("100 posted buffers", || a.adapter.qps()[0].empty_buffers == 100);
}

#[test]
fn each_worker_runs_on_its_cpu() {
    alone(|| {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
        let cpus: Vec<_> =
            (0..1024).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).take(2).collect();
        let [_host] = hosts_with(&Subnet::default(), |host| {
            (host.settings().workers, host.settings().cpu) = (2, cpus.clone());
        });
        // Field 39 of proc_pid_stat(5) is the processor.
        let used: BTreeSet<_> = of_threads("packets", "stat", 38).into_iter().collect();
        assert_eq!(used, cpus.iter().map(|&cpu| cpu as u64).collect());
    });
}

#[test]
fn an_idle_interface_wakes_no_thread() {
    alone(|| {
        let [_host] = hosts_with(&Subnet::default(), |host| {
            host.settings().addresses.truncate(1);
            host.sysctl("ipv6/conf/default/disable_ipv6", "1");
        });
        let all = || [wake_ups(), of_threads("qp-control", "schedstat", 2)];
        // The watchdog looks every second, and the announcements of a new link end by themselves.
        wait_for("three seconds without a wake-up", || {
            let before = all();
            std::thread::sleep(Duration::from_secs(3));
            before == all() && before.iter().all(|threads| !threads.is_empty())
        });
    });
}
