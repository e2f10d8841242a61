//! The client commands.

use std::io::BufReader;
use std::process::Stdio;

use ipoibd::control::{Call, Code, GroupName, MembershipEvent, Refusal};
use ipoibd::diagnosis::Diagnosis;
use ipoibd::report::{
    AddressState, Group, GroupState, Groups, Holder, InterfaceAddress, InterfaceStatus, Neighbour,
    NeighbourState, Neighbours, Why,
};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use wire::sa::JoinState;
use wire::{Lid, Mtu, QKey, Rate};

use crate::mock::*;

#[test]
fn status_is_a_table_in_hex_with_reasons_below() {
    let mut mock = Mock::start();
    let child = mock.spawn("status");
    mock.answer_status(vec![interface_up("ipoib0"), interface_down("b\x1b", "no\nSM")]);
    assert_eq!(
        success(child),
        r"NAME     STATE  DEVICE  PORT  PKEY    MTU   LID  QPN       QKEY        SL  MAC                GID
ipoib0   up     mlx5_0  1     0xffff  2044  12   0x000048  0x00000b1b  0   02:00:00:a1:b2:c3  fe80::2:c903:a1:b2c3
b\u{1b}  down   -       -     -       -     -    -         -           -   -                  -

b\u{1b} is down: no\nSM
"
    );
}

#[test]
fn status_as_json_has_numbers_and_nulls() {
    let mut mock = Mock::start();
    let child = mock.spawn("status --json");
    mock.answer_status(vec![interface_up("a\"b\\"), interface_down("c", "no SM")]);
    let status: Value = serde_json::from_str(&success(child)).unwrap();
    let mut expected = json!({
        "name": "a\"b\\", "state": "up", "reason": null, "ifindex": 7, "device": "mlx5_0",
        "port": 1, "guid": "0x0002c90300a1b2c3", "mac": "02:00:00:a1:b2:c3", "qpn": 72,
        "gid": "fe80::2:c903:a1:b2c3", "lid": 12, "sm_lid": 1, "pkey": 65535, "qkey": 2843,
        "mtu": 2044, "sl": 0, "rate_mbps": 10000, "shared": false, "offload": true,
        "problems": [], "limited_member": false, "audit": null, "sm_reachable": true,
        "source": "flags", "owner": null, "guests_only": false, "optional": false,
        "device_absent": false, "unresolved": [], "warnings": [], "workers": null,
        "tap_queues": null, "nice": null, "rx_buffers": null, "tx_buffers": null,
        "tentative": [], "duplicates": [], "checksum_offload": [],
        "problem_details": [], "warning_details": [], "moved": null,
    });
    // `json!` can take no more keys.
    expected["addresses"] = Value::Null;
    assert_eq!(status["interfaces"][0], expected);
    assert_eq!(status["interfaces"][1]["state"], "down");
    assert_eq!(status["interfaces"][1].get("qpn"), Some(&Value::Null));
}

#[test]
fn status_names_the_addresses_and_of_thousands_the_unusable_first() {
    let address = |text: &str, interface: &str, state| InterfaceAddress {
        address: text.parse().unwrap(),
        interface: interface.into(),
        state,
    };
    let few = vec![
        address("10.0.0.2/24", "few", AddressState::Usable),
        address("fd00::2/64", "bond0", AddressState::Tentative),
    ];
    let usable = |n| address(&format!("fd00::{n:x}/64"), "many", AddressState::Usable);
    let duplicate = address("fd01::1/64", "many", AddressState::Duplicate);
    let many = (1..5000).map(usable).chain([duplicate]).collect();
    let interfaces = [("few", few), ("many", many), ("none", Vec::new())]
        .map(|(name, own)| InterfaceStatus { addresses: Some(own), ..interface_up(name) });

    let mut mock = Mock::start();
    let child = mock.spawn("status");
    mock.answer_status(interfaces.to_vec());
    let text = success(child);
    assert_has(&text, "\nfew: addresses 10.0.0.2/24, fd00::2/64 on bond0 (tentative)\n");
    assert_has(&text, "\nmany: addresses fd01::1/64 (duplicate), fd00::1/64, ");
    assert_has(&text, " fd00::f/64, and 4984 more, which --json lists\nnone: no IP address\n");

    let child = mock.spawn("status --json");
    mock.answer_status(interfaces.to_vec());
    let status: Value = serde_json::from_str(&success(child)).unwrap();
    assert_eq!(
        status["interfaces"][1]["addresses"][4999],
        json!({"address": "fd01::1/64", "interface": "many", "state": "duplicate"})
    );
}

#[test]
fn groups_say_who_holds_them() {
    let mut mock = Mock::start();
    let child = mock.spawn("groups");
    let Call::Groups(reply) = mock.next_call() else { panic!("not a groups call") };
    let whys = [Why::Host { groups: vec![[224, 0, 0, 251].into()] }, Why::Client { pid: Some(9) }];
    let group = Group {
        device: "mlx5_0".into(),
        port: 1,
        mgid: "ff12:401b:ffff::fb".parse().unwrap(),
        mlid: Some(Lid(0xc002)),
        state: GroupState::Joined,
        join_state: JoinState(9),
        attached: false,
        reason: Some("no attachments left".into()),
        holders: whys.map(|why| Holder { interface: "ib".into(), why }).into(),
    };
    reply.send(Groups { groups: vec![group] }).unwrap();
    assert_has(
        &success(child),
        "mlx5_0/1  ff12:401b:ffff::fb  0xc002  joined  full+send-only-full  no        \
         ib (host 224.0.0.251), ib (client pid 9)  no attachments left\n",
    );
}

#[test]
fn neighbours_show_every_address_together() {
    let mut mock = Mock::start();
    let child = mock.spawn("neighbours");
    let Call::Neighbours(reply) = mock.next_call() else { panic!("not a neighbours call") };
    let peer = interface_up("ipoib0");
    let neighbour = Neighbour {
        interface: peer.name,
        ips: vec![[10, 0, 0, 1].into()],
        mac: peer.mac.unwrap(),
        qpn: peer.qpn,
        gid: peer.gid,
        lid: peer.lid,
        state: NeighbourState::Reachable,
        last_heard_seconds: Some(75),
        node_description: Some("node1\nmlx5_0".into()),
        ..Neighbour::default()
    };
    reply.send(Neighbours { neighbours: vec![neighbour] }).unwrap();
    let row = "10.0.0.1  02:00:00:a1:b2:c3  0x000048  fe80::2:c903:a1:b2c3  12   peer  reachable";
    assert_has(&success(child), &format!("{row}  75s ago  node1\\nmlx5_0"));
}

#[test]
fn without_a_daemon_each_command_names_the_socket() {
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("absent.sock");
    let commands = "status,groups,neighbours,stats,join 239.1.2.3,wait --timeout 0,capture -w -";
    for words in commands.split(',') {
        let error = failure(ipoibd(words).arg("--socket").arg(&socket).spawn().unwrap());
        assert_has(&error, &format!("no daemon is running at {}\n", socket.display()));
        assert_has(&error, "\n hint: start one with `ipoibd run`");
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let mut mock = Mock::start();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = ipoibd("stats --watch 0.1 --socket");
    let child = command.arg(&mock.socket).stdout(Stdio::from(writer)).spawn().unwrap();
    let Call::Stats(reply) = mock.next_call() else { panic!("not a stats call") };
    reply.send(crate::metrics::stats("ib")).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}

#[test]
fn wait_outlasts_an_absent_daemon_and_a_down_interface() {
    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("control.sock");
    let absent = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    let child = ipoibd("wait --timeout 60 --socket").arg(&socket).spawn().unwrap();
    drop((absent.accept().unwrap(), absent));
    std::fs::remove_file(&socket).unwrap();
    let mut mock = Mock::start_in(directory);
    mock.answer_status(vec![interface_up("a"), interface_down("b", "no SM")]);
    mock.answer_status(vec![interface_up("a"), interface_up("b")]);
    assert_eq!(success(child), "");
}

#[test]
fn wait_gives_every_reason() {
    let mut mock = Mock::start();
    let child = mock.spawn("wait --timeout 0");
    mock.answer_status(vec![interface_down("a", "no SM"), interface_down("b", "no cable")]);
    assert_eq!(
        failure(child),
        "error: not up after 0 s\ncause: a is down: no SM\ncause: b is down: no cable\n"
    );
}

#[test]
fn wait_is_for_all_that_are_required_or_for_any_or_for_those_named() {
    let down = |name| interface_down(name, "no SM");
    let optional =
        |name, device_absent| InterfaceStatus { optional: true, device_absent, ..down(name) };
    let nameless = InterfaceStatus {
        unresolved: vec!["n7".into()],
        reason: Some("the name n7 does not resolve".into()),
        ..interface_up("a")
    };
    let [unchecked, taken] = ["fd00::1", "fd00::11"].map(|ip| ip.parse().unwrap());
    let tentative = |tentative| InterfaceStatus {
        tentative,
        duplicates: vec![taken],
        problems: vec!["another node has the address fd00::11".into()],
        ..interface_up("a")
    };
    let mut mock = Mock::start();
    for (flags, interfaces, obstacle) in [
        ("", vec![], None),
        ("", vec![optional("a", true)], None),
        ("", vec![optional("a", false)], Some("a is down")),
        ("", vec![nameless], Some("a lacks an address: the name n7 does not resolve")),
        ("", vec![tentative(vec![unchecked, taken])], Some("a lacks an address: fd00::1\n")),
        ("", vec![tentative(vec![taken])], Some("address: another node has the address fd00::11")),
        (" --any", vec![optional("a", true)], None),
        (" --any", vec![down("a"), interface_up("b")], None),
        (" --any", vec![down("a"), optional("b", true)], Some("a is down")),
        (" --interface b", vec![down("a"), interface_up("b")], None),
        (" -i a -i b", vec![optional("a", true), interface_up("b")], Some("a is down")),
        (" -i a -i b", vec![interface_up("b")], Some("has no interface a")),
        (" -i a -i b --any", vec![interface_up("b")], None),
        (" -i a --any", vec![down("a"), interface_up("b")], Some("a is down")),
    ] {
        let child = mock.spawn(&format!("wait --timeout 0{flags}"));
        mock.answer_status(interfaces);
        match obstacle {
            Some(obstacle) => assert_has(&failure(child), obstacle),
            None => assert_eq!(success(child), ""),
        }
    }
}

#[test]
fn status_notes_what_the_table_cannot_show() {
    let mut mock = Mock::start();
    let child = mock.spawn("status");
    let troubled = InterfaceStatus {
        limited_member: true,
        sm_reachable: Some(false),
        audit: Some("rejoin".into()),
        reason: Some("no name".into()),
        problems: vec!["no name".into(), "no IPv6".into()],
        source: Some("/etc/a.toml".into()),
        ..interface_up("a")
    };
    let (source, owner) = (Some("add".into()), Some("cni".into()));
    mock.answer_status(vec![troubled, InterfaceStatus { source, owner, ..interface_up("b") }]);
    let text = success(child);
    assert_eq!(text.matches("a: no name\n").count(), 1);
    for part in [
        " 0x7fff ",
        "a: the port is a limited member",
        "a: the subnet manager does not answer",
        "checked by joining again",
        "a: no IPv6\n",
        "added by cni: b\nfrom /etc/a.toml: a\n",
    ] {
        assert_has(&text, part);
    }
}

#[test]
fn join_prints_each_event_and_holds_until_it_is_stopped() {
    let mut mock = Mock::start();
    let mut child = mock
        .spawn("join broadcast -i ib --create --no-attach --qkey 0xb1b --ib-mtu 2048 --rate 2.5");
    let Joined { client, pid, spec, events } = mock.accept_join();
    assert_eq!(pid, Some(child.id()));
    assert_eq!(
        (spec.create, spec.attaches(), spec.interface.as_deref()),
        (true, false, Some("ib"))
    );
    assert_eq!((spec.qkey, spec.mtu, spec.rate), (Some(QKey(0xb1b)), Some(Mtu(4)), Some(Rate(2))));

    events.send(MembershipEvent::Failed { reason: "no SM".into(), retrying: true });
    events.send(MembershipEvent::Joined(broadcast_record()));
    events.send(MembershipEvent::Lost { reason: "the port is down".into() });
    let mut lines = BufReader::new(child.stdout.take().unwrap());
    assert_eq!(read_line(&mut lines), "failed, retrying: no SM");
    assert_eq!(
        read_line(&mut lines),
        "joined ff12:401b:ffff::ffff:ffff mlid 0xc000 qkey 0x00000b1b pkey 0xffff mtu 2048 sl 0 \
         rate 10 Gb/s as full"
    );
    assert_eq!(read_line(&mut lines), "lost: the port is down");
    signal(&child, Signal::TERM);
    mock.expect_closed(client);
    success(child);
}

#[test]
fn a_killed_join_is_released() {
    let mut mock = Mock::start();
    let mut child = mock.spawn("join 239.1.2.3 --send-only");
    let joined = mock.accept_join();
    assert!(joined.spec.send_only && !joined.spec.attaches());
    child.kill().unwrap();
    child.wait().unwrap();
    mock.expect_closed(joined.client);
}

#[test]
fn join_fails_when_it_is_refused_or_the_daemon_stops() {
    let mut mock = Mock::start();
    let child = mock.spawn("join 239.1.2.3 -i nope");
    let Call::Join { client, reply, .. } = mock.next_call() else { panic!("not a join") };
    reply.send(Err(Refusal::new(Code::NotFound, "no interface is named nope"))).unwrap();
    assert_has(&failure(child), "cause: no interface is named nope");
    mock.expect_closed(client);

    let child = mock.spawn("join 239.1.2.3");
    let joined = mock.accept_join();
    joined.events.send(MembershipEvent::Failed { reason: "wrong Q_Key".into(), retrying: false });
    assert_has(&failure(child), "cause: wrong Q_Key");
    mock.expect_closed(joined.client);

    let child = mock.spawn("join 239.1.2.3");
    mock.accept_join();
    drop(mock);
    assert_has(&failure(child), "closed the connection");
}

#[test]
fn mgids_and_ipv6_groups_are_told_apart() {
    let is_mgid = |text: &str| text.parse().ok().map(|name| matches!(name, GroupName::Mgid(_)));
    for mgid in ["ff12:401b:ffff::1", "FF15:A01B:FE80::1", "::", "mgid:ff02::1"] {
        assert_eq!(is_mgid(mgid), Some(true), "{mgid}");
    }
    for ip in ["224.0.0.251", "ff02::1", "ff15::1234", "ff3e:30:2001:db8::1", "ip:ff12:401b::1"] {
        assert_eq!(is_mgid(ip), Some(false), "{ip}");
    }
    for neither in ["10.0.0.1", "fe80::1", "fe12:401b::1", "mgid:239.1.2.3", "ip:::", ""] {
        assert_eq!(is_mgid(neither), None, "{neither}");
    }
}

#[test]
fn doctor_gives_the_daemon_s_reason() {
    let mut mock = Mock::start();
    let child = mock.spawn("doctor");
    mock.answer_status(vec![interface_down("ib", "there is no RDMA device named mlx9")]);
    assert_has(&failure(child), "ib is down: there is no RDMA device named mlx9");
}

/// The steps of `doctor --json`, which must be one line that agrees with the exit status.
fn doctor_s_steps(child: std::process::Child) -> Vec<Value> {
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.stdout.iter().filter(|&&byte| byte == b'\n').count(), 1, "{output:?}");
    let document: Value = serde_json::from_slice(&output.stdout).unwrap();
    let steps = document["steps"].as_array().unwrap().clone();
    let is_ok = steps.iter().all(|step| step["outcome"] != "fault");
    assert_eq!(document, json!({"ok": is_ok, "steps": steps}));
    assert_eq!(output.status.code(), Some((!is_ok).into()));
    steps
}

#[test]
fn doctor_prints_one_document_whatever_fails() {
    let mut mock = Mock::start();
    let child = mock.spawn("doctor --json");
    mock.answer_status(vec![interface_down("a\"\n", "no SM")]);
    let text = "a\"\n is down: no SM";
    assert_eq!(
        doctor_s_steps(child)[0],
        json!({"step": "daemon", "outcome": "fault", "text": text, "cure": null, "interface": "a\"\n"})
    );
    let child = mock.spawn("doctor --json");
    mock.answer_status(vec![InterfaceStatus { guid: None, ..interface_up("ib") }]);
    assert_eq!(doctor_s_steps(child)[0]["outcome"], "ok");

    let folder = TempDir::new().unwrap();
    let outcomes = |words: &str| {
        let mut command = ipoibd(&format!("doctor --json --socket none {words}"));
        let steps = doctor_s_steps(command.current_dir(&folder).spawn().unwrap());
        let words = steps.iter().map(|step| format!("{} {}", step["outcome"], step["step"]));
        words.collect::<Vec<_>>().join(", ").replace('"', "")
    };
    assert_eq!(outcomes("--device absent"), "note daemon, fault adapter");
    assert_eq!(outcomes("--config file"), "fault file");
    let with_file = |text: &str| {
        std::fs::write(folder.path().join("file"), format!("[[interface]]\n{text}")).unwrap();
        outcomes("--config file")
    };
    assert_eq!(with_file("mtu = 65520"), "fault file");
    assert_eq!(
        with_file("device = 'absent'\nname = 'lo'\ncpu = 1023"),
        "note daemon, ok file, fault adapter, fault name, fault CPU"
    );
    assert_eq!(with_file("device = 'absent*'"), "note daemon, ok file, fault adapter");
    for device in ["absent", "absent*"] {
        let text = format!("device = '{device}'\noptional = true");
        assert_eq!(with_file(&text), "note daemon, ok file, note adapter");
    }
}

#[test]
fn problems_are_whole_lines_in_json_and_are_divided_by_doctor() {
    let mut mock = Mock::start();
    let problems = vec![Diagnosis::new("it is a port of a; b", "take it out"), "c; d".into()];
    let troubled = InterfaceStatus { guid: None, problems, ..interface_up("ib") };
    let child = mock.spawn("status --json");
    mock.answer_status(vec![troubled.clone()]);
    let status: Value = serde_json::from_str(&success(child)).unwrap();
    let own = &status["interfaces"][0];
    assert_eq!(own["problems"], json!(["it is a port of a; b; take it out", "c; d"]));
    assert_eq!(
        own["problem_details"],
        json!([{ "cause": "it is a port of a; b", "cure": "take it out" }, { "cause": "c; d" }])
    );

    let child = mock.spawn("doctor");
    mock.answer_status(vec![troubled]);
    assert_has(
        &success(child),
        "WARN  daemon          it is a port of a; b\n      what to do      take it out\n\
         WARN  daemon          c; d\n      what to do      see the daemon's log\n",
    );
}

#[test]
fn an_answer_needs_only_the_whole_text() {
    let refusal: Refusal = serde_json::from_str(r#"{"code":"failed","message":"a; b"}"#).unwrap();
    assert_eq!(refusal, Refusal::new(Code::Failed, "a; b"));
    let status: InterfaceStatus = serde_json::from_str(r#"{"warnings":["a; b"]}"#).unwrap();
    assert_eq!((status.problems, status.warnings), (vec![], vec!["a; b".into()]));
    assert_eq!(
        json!(Refusal::new(Code::Failed, Diagnosis::new("a", "b"))),
        json!({ "code": "failed", "message": "a; b", "cause": "a", "cure": "b" })
    );
}

#[test]
fn generates_a_man_page_for_each_command_and_completions() {
    let directory = TempDir::new().unwrap();
    for words in ["generate man", "generate completions"] {
        success(ipoibd(words).arg(directory.path()).spawn().unwrap());
    }
    let read = |name| std::fs::read_to_string(directory.path().join(name));
    assert_has(&read("ipoibd.8").unwrap(), r"ipoibd\-doctor(8)");
    assert_has(&read("ipoibd-run.8").unwrap(), r"\-\-wait\-for\-device");
    assert_has(&read("ipoibd-wait.8").unwrap(), r#".SH "EXIT STATUS""#);
    assert_has(&read("ipoibd.toml.5").unwrap(), r"\fBrx_buffers\fR (integer)");
    assert_has(&read("ipoibd.bash").unwrap(), "--send-only");
    assert!(read("ipoibd-generate.8").is_err());
}
