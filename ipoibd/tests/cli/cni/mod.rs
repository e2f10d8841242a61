//! The CNI plugin's side of the specification, with real links and a script in place of `macvlan`.
//! The lab's `containers.sh` has the real plugins, the real daemon and real traffic.

mod host;

use std::fs;
use std::thread;

use serde_json::{Value, json};

use host::{Host, PEER_MAC};

#[track_caller]
fn assert_refused(outcome: Result<Value, Value>, code: u32, words: &str) {
    let error = outcome.unwrap_err();
    let text =
        format!("{}: {}", error["msg"].as_str().unwrap(), error["details"].as_str().unwrap());
    assert!(error["code"] == code && text.contains(words) && text.len() < 400, "{error}");
    assert!(error["cniVersion"].is_string(), "{error}");
}

#[test]
fn version_repeats_the_runtime_s_own() {
    let supported = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
    assert_eq!(
        Host::new().run("VERSION", &[], br#"{"cniVersion": "0.4.0"}"#),
        Ok(json!({ "cniVersion": "0.4.0", "supportedVersions": supported }))
    );
}

#[test]
fn an_added_interface_goes_with_its_last_pod_and_another_stays() {
    let host = Host::new();
    host.cni("ADD", "a", json!({ "mtu": 1500, "ipam": { "type": "static" } })).unwrap();
    let config = &host.delegated()[0]["config"];
    assert_eq!(
        [&config["type"], &config["master"], &config["mtu"], &config["ipam"]["type"]],
        [&json!("macvlan"), &json!("ibcni0.8001"), &json!(1500), &json!("static")]
    );
    // The second pod is on another network, which spells the same partition differently.
    let other = json!({ "name": "other", "pkey": 1 });
    host.cni("ADD", "b", other.clone()).unwrap();
    host.cni("ADD", "c", json!({ "pkey": null })).unwrap();
    assert_eq!(host.names(), ["ipoib0", "ibcni0.8001"]);

    for _ in 0..2 {
        assert_eq!(host.cni("DEL", "a", json!({})), Ok(Value::Null));
    }
    assert_eq!(host.names(), ["ipoib0", "ibcni0.8001"]);
    // The kernel takes a moment to destroy the namespace, and the daemon sees a guest until then.
    host.sh("umount pods/b && rm pods/b");
    host.daemon().lingering_guests = 2;
    host.run("DEL", &[("CNI_CONTAINERID", "b")], host.network(other).as_bytes()).unwrap();
    host.cni("DEL", "c", json!({ "pkey": null })).unwrap();
    assert_eq!(host.names(), ["ipoib0"]);
}

#[test]
fn a_failed_add_is_undone_and_keeps_the_delegate_s_error() {
    let host = Host::new();
    host.macvlan_says("ADD", &json!({ "code": 999, "msg": "no addresses are left" }));
    assert_refused(host.cni("ADD", "a", json!({})), 999, "no addresses are left");
    assert_eq!(host.delegated_in_short(), ["ADD a with netns", "DEL a with netns"]);
    assert_eq!(host.names(), ["ipoib0"]);
}

#[test]
fn a_link_that_was_there_before_is_left_alone() {
    let host = Host::new();
    let (taken, network) = ([("CNI_IFNAME", "lo")], host.network(json!({})));
    assert_refused(host.run("ADD", &taken, network.as_bytes()), 4, "CNI_IFNAME");
    host.run("DEL", &taken, network.as_bytes()).unwrap();
    assert_eq!(host.delegated_in_short(), ["DEL a"]);

    // Another network has the name, and no record says so.
    host.cni("ADD", "a", json!({})).unwrap();
    host.sh("rm run/control.sock.cni");
    let other = json!({ "name": "other" });
    assert_refused(host.cni("ADD", "a", other.clone()), 4, "already has an interface net1");
    host.cni("DEL", "a", other).unwrap();
    assert!(host.has_link("a"));
}

#[test]
fn the_result_extends_the_previous_one_in_the_runtime_s_version() {
    let host = Host::new();
    host.macvlan_says("VERSION", &json!({ "supportedVersions": ["1.0.0"] }));
    let (first, dns) =
        (json!({ "address": "10.9.0.2/24", "interface": 0 }), json!({ "domain": "x" }));
    let second = json!({ "address": "10.1.0.2/16", "interface": 1 });
    let previous = json!({ "interfaces": [{ "name": "eth0" }], "ips": [first], "dns": dns });
    let result = host.cni("ADD", "a", json!({ "prevResult": previous })).unwrap();
    assert_eq!(
        result,
        json!({ "cniVersion": "1.1.0", "interfaces": [{ "name": "eth0" }, { "name": "net1" }],
                "ips": [first, second], "dns": dns })
    );
    assert_eq!(host.delegated()[0]["config"]["cniVersion"], "1.0.0");

    host.cni("CHECK", "a", json!({ "prevResult": result })).unwrap();
    assert_eq!(host.delegated()[0]["config"]["prevResult"]["ips"], json!([second]));
}

#[test]
fn check_and_status_follow_the_interface_and_the_delegate() {
    let host = Host::new();
    assert_refused(host.cni("CHECK", "a", json!({})), 3, "not on the network");
    assert_eq!(host.cni("STATUS", "", json!({})), Ok(Value::Null));
    host.macvlan_says("STATUS", &json!({ "code": 50, "msg": "the pool is empty" }));
    assert_refused(host.cni("STATUS", "", json!({})), 50, "the pool is empty");

    host.cni("ADD", "a", json!({})).unwrap();
    host.daemon().interfaces[1]["state"] = "down".into();
    host.daemon().interfaces[1]["reason"] = "no cable".into();
    assert_refused(host.cni("CHECK", "a", json!({})), 11, "no cable");
    assert_refused(host.cni("STATUS", "", json!({})), 51, "no cable");
}

#[test]
fn gc_frees_only_its_own_network_s_stale_pods_and_tries_again() {
    let host = Host::new();
    host.cni("ADD", "a", json!({})).unwrap();
    host.cni("ADD", "b", json!({})).unwrap();
    host.cni("ADD", "c", json!({ "name": "other", "pkey": "0x8002" })).unwrap();
    host.delegated();
    let keep_a = json!({ "cni.dev/valid-attachments": [{ "containerID": "a", "ifname": "net1" }] });
    host.macvlan_says("DEL", &json!({ "code": 5, "msg": "the disk is full" }));
    assert_refused(host.cni("GC", "", keep_a.clone()), 5, "the disk is full");
    fs::remove_file(host.path("DEL")).unwrap();
    host.cni("GC", "", keep_a).unwrap();
    let once = ["DEL b", "GC"];
    assert_eq!(host.delegated_in_short(), [once, once].concat());
    assert_eq!(host.names(), ["ipoib0", "ibcni0.8001", "ibcni0.8002"]);

    // GC deletes no link, and so the interface stays for as long as one is there.
    let keep_none = json!({ "cni.dev/valid-attachments": [] });
    host.cni("GC", "", keep_none.clone()).unwrap();
    assert!(host.has_link("a"));
    host.sh("umount pods/a pods/b");
    host.cni("GC", "", keep_none).unwrap();
    assert_eq!(host.names(), ["ipoib0", "ibcni0.8002"]);
}

#[test]
fn what_is_missing_is_named_and_keeps_no_pod_from_being_deleted() {
    let host = Host::new();
    let no_daemon = json!({ "socket": host.path("nowhere/control.sock") });
    assert_refused(host.cni("ADD", "a", no_daemon.clone()), 11, "systemctl start ipoibd");
    assert_refused(host.cni("STATUS", "", no_daemon.clone()), 50, "no daemon is running");
    host.cni("DEL", "a", no_daemon).unwrap();

    // Without CNI_PATH, the delegate is beside the plugin.
    host.run("STATUS", &[("CNI_PATH", "")], host.network(json!({})).as_bytes()).unwrap();
    fs::remove_file(host.path("macvlan")).unwrap();
    assert_refused(host.cni("ADD", "a", json!({})), 100, "containernetworking-plugins");
    assert_refused(host.cni("STATUS", "", json!({})), 50, "no macvlan plugin");
    host.cni("DEL", "a", json!({ "pkey": "wrong" })).unwrap();
    assert_eq!(host.names(), ["ipoib0"]);
}

#[test]
fn mistakes_get_the_specification_s_codes() {
    let host = Host::new();
    host.macvlan_says("DEL", &json!({ "code": 999, "msg": "the same mistake" }));
    for (command, changes, code, words) in [
        ("ADD", json!({ "cniVersion": "2.0.0" }), 1, "0.3.1"),
        ("CHECK", json!({ "cniVersion": "0.3.1" }), 1, "0.4.0 or later"),
        ("GC", json!({ "cniVersion": "1.0.0" }), 1, "1.1.0 or later"),
        ("ADD", json!({ "pKey": "0x8002" }), 2, r#""pKey": "0x8002""#),
        ("ADD", json!({ "mastr": "ib0" }), 2, "`master`"),
        ("ADD", json!({ "linkincontainer": true }), 2, "macvlan plugin itself"),
        ("ADD", json!({ "master": "x".repeat(100_000) }), 7, "an interface name"),
        ("ADD", json!({ "mode": "passthru" }), 7, "use the mode bridge"),
        ("ADD", json!({ "MODE": "passthru" }), 7, "use the mode bridge"),
        ("STATUS", json!({ "mode": "source" }), 7, "bridge, private or vepa"),
        ("ADD", json!({ "bcqueuelen": -1 }), 7, "`bcqueuelen`"),
        ("ADD", json!({ "MTU": 9000 }), 7, "68 to 4092"),
        ("ADD", json!({ "socket": [] }), 7, "`socket`"),
        ("RENAME", json!({}), 4, "CNI_COMMAND"),
        ("GC", json!({ "cni.dev/valid-attachments": 1 }), 6, "valid-attachments"),
        ("ADD", json!({ "pkey": "8001" }), 7, "hexadecimal or decimal"),
        ("ADD", json!({ "pkey": [1] }), 7, "wrong type"),
        ("ADD", json!({ "name": "../x" }), 7, "`name`"),
        ("ADD", json!({ "port": 2 }), 7, "no port 2"),
        ("ADD", json!({ "mtu": 4092 }), 7, "at most 2044"),
        ("ADD", json!({ "device": "mock9" }), 11, "this host has mock0"),
    ] {
        assert_refused(host.cni(command, "a", changes.clone()), code, words);
        assert_eq!(host.delegated(), [] as [Value; 0]);
        assert_eq!(host.cni("DEL", "a", changes), Ok(Value::Null));
        host.delegated();
    }
    let network = host.network(json!({}));
    for name in ["CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"] {
        for value in ["", "/dev/null"] {
            assert_refused(host.run("ADD", &[(name, value)], network.as_bytes()), 4, name);
        }
    }
    assert_refused(host.run("ADD", &[], b"{"), 6, "JSON");
    assert_refused(host.run("ADD", &[], &vec![b' '; (4 << 20) + 1]), 6, "4 MiB");
    assert_eq!((host.names(), host.delegated()), (vec!["ipoib0".into()], vec![]));

    host.run("ADD", &[], format!("\u{feff}{network}\r\n").as_bytes()).unwrap();
}

#[test]
fn a_definition_for_another_plugin_works_in_each_version() {
    let host = Host::new();
    let ipam = json!({ "type": "host-local", "subnet": "192.168.2.0/24" });
    for version in [Value::Null, json!(""), json!("0.2.0"), json!("0.3.0"), json!("1.0.0")] {
        let definition = json!({ "cniVersion": version, "pkey": null, "Master": "ipoib0", "mode": "bridge",
                                 "MTU": 1496, "linkInContainer": false, "IPAM": ipam });
        let expected = version.as_str().filter(|own| !own.is_empty()).unwrap_or("0.1.0");
        assert_eq!(host.cni("ADD", "a", definition.clone()).unwrap()["cniVersion"], expected);
        let mut config = host.delegated()[0]["config"].take();
        config.as_object_mut().unwrap().retain(|key, _| key != "socket" && key != "pkey");
        assert_eq!(
            config,
            json!({ "cniVersion": expected, "name": "tenant", "type": "macvlan", "master": "ipoib0",
                    "mode": "bridge", "mtu": 1496, "ipam": ipam })
        );
        host.cni("DEL", "a", definition).unwrap();
        assert_eq!(host.delegated_in_short(), ["DEL a with netns"]);
    }

    // macvlan cannot write a result of the first versions that has no address.
    host.macvlan_says("ADD", &json!({ "interfaces": [{ "name": "net1" }] }));
    let bare = host.cni("ADD", "a", json!({ "cniVersion": null, "ipam": {} }));
    assert_eq!(bare, Ok(json!({ "cniVersion": "0.1.0" })));
    assert_eq!(host.delegated()[0]["config"]["cniVersion"], "0.3.0");
}

#[test]
fn master_names_an_interface_or_what_is_above_it() {
    let host = Host::new();
    let on = |master: &str| json!({ "master": master, "pkey": null });
    for (changes, words) in [
        (on("ib7"), "there is no interface ib7"),
        (on("lo"), "lo is no IPoIB interface"),
        (
            json!({ "master": "ipoib0" }),
            "`pkey` contradicts `master`: ipoib0 is in partition 0xffff",
        ),
        (json!({ "master": "ipoib0", "device": "mock1" }), "`device` contradicts"),
        (json!({ "master": "ipoib0", "port": 2 }), "`port` contradicts"),
    ] {
        assert_refused(host.cni("ADD", "a", changes), 7, words);
    }
    let agreeing = json!({ "master": "ipoib0", "device": "mock0", "port": 1, "pkey": "0x7fff" });
    host.cni("ADD", "a", agreeing.clone()).unwrap();
    host.cni("DEL", "a", agreeing).unwrap();

    host.sh("ip link add br0 up type bridge && ip link set ipoib0 master br0");
    for changes in [on("ipoib0"), on("")] {
        assert_refused(host.cni("ADD", "a", changes), 7, "set `master` to br0");
    }
    host.delegated();
    for command in ["ADD", "CHECK"] {
        host.cni(command, "a", on("br0")).unwrap();
        assert_eq!(host.delegated()[0]["config"]["master"], "br0");
    }
}

#[test]
fn a_mac_that_could_not_work_is_refused_wherever_it_is_given() {
    let host = Host::new();
    host.cni("ADD", "b", json!({ "pkey": null })).unwrap();
    host.sh("nsenter --net=pods/b ip link set net1 address 02:00:00:00:00:0b");
    host.sh("ip link set ipoib0 address b2:00:00:00:00:01");
    let add = |arguments: &str, mut changes: Value| {
        changes["pkey"] = Value::Null;
        host.run("ADD", &[("CNI_ARGS", arguments)], host.network(changes).as_bytes())
    };
    for (mac, words) in [
        ("B2-00-00-00-00-01", "the host already has"),
        ("0200.0000.000b", "another guest already has"),
        (PEER_MAC, "a peer already has"),
        ("b6:00:00:00:00:00", "the daemon already has"),
        ("01:00:5e:00:00:01", "unicast"),
        ("00:00:00:00:00:00", "unicast"),
        ("02:00:00:00:00:00:00:01", "six bytes"),
    ] {
        assert_refused(add("", json!({ "Mac": mac })), 7, words);
    }
    let (own, free) = ("b2:00:00:00:00:01", "b6:00:00:00:00:02");
    assert_refused(add(&format!("MAC={own}"), json!({ "mac": free })), 7, "the host");
    let from_runtime = |mac| json!({ "runtimeconfig": { "MAC": mac } });
    assert_refused(add(&format!("MAC={free}"), from_runtime(own)), 7, "the host");
    assert_refused(add("MAC=wrong", json!({})), 4, "CNI_ARGS");

    // A random MAC may well start as a peer's does.
    host.delegated();
    add(&format!("MAC={own};IP=10.1.0.9"), from_runtime(free)).unwrap();
    assert_eq!(host.delegated()[0]["args"], format!("IgnoreUnknown=1;MAC={own};IP=10.1.0.9"));
}

#[test]
fn bcqueuelen_works_with_a_macvlan_that_ignores_it() {
    let host = Host::new();
    host.cni("ADD", "a", json!({ "bcQueueLen": 321 })).unwrap();
    let link = host.sh("nsenter --net=pods/a ip -details link show net1");
    assert!(link.contains(" bcqueuelen 321 "), "{link}");
}

#[test]
fn del_works_and_spares_other_pods_whatever_has_become_of_the_record() {
    const RECORD: &str = "run/control.sock.cni";
    for (damage, is_tidied) in [
        (format!("rm {RECORD}*"), true),
        (format!(": >{RECORD}"), true),
        (format!("echo garbled >{RECORD}"), true),
        (format!("rm {RECORD}* && mkdir {RECORD} {RECORD}.lock"), true),
        ("! cat /dev/zero >run/filler 2>/dev/null".into(), true),
        ("mount -o remount,bind,ro run".into(), false),
    ] {
        let host = Host::new();
        host.cni("ADD", "a", json!({})).unwrap();
        host.cni("ADD", "b", json!({})).unwrap();
        host.sh(&damage);
        host.cni("CHECK", "a", json!({})).unwrap();
        host.cni("DEL", "a", json!({})).unwrap();
        // The only pod that a new record knows is not the interface's last.
        host.cni("ADD", "c", json!({})).unwrap();
        host.cni("DEL", "c", json!({})).unwrap();
        assert_eq!(["a", "b", "c"].map(|pod| host.has_link(pod)), [false, true, false], "{damage}");
        host.cni("DEL", "b", json!({})).unwrap();
        assert!(!host.has_link("b"), "{damage}");
        assert_eq!(host.names() == ["ipoib0"], is_tidied, "{damage}");
    }
}

#[test]
fn a_failed_del_fails_again_until_the_address_is_freed() {
    let host = Host::new();
    host.cni("ADD", "a", json!({})).unwrap();
    host.macvlan_says("DEL", &json!({ "code": 11, "msg": "no DHCP daemon" }));
    for _ in 0..2 {
        assert_refused(host.cni("DEL", "a", json!({})), 11, "no DHCP daemon");
    }
    fs::remove_file(host.path("DEL")).unwrap();
    host.cni("DEL", "a", json!({})).unwrap();
    assert_eq!(host.names(), ["ipoib0"]);
}

#[test]
fn an_add_outlasts_a_removal_that_races_with_it() {
    let host = Host::new();
    host.cni("ADD", "a", json!({})).unwrap();
    // The interface goes with pod a, just before pod b's macvlan is made.
    fs::write(host.path("network"), host.network(json!({}))).unwrap();
    let race = "rm run/control.sock.cni
        CNI_COMMAND=DEL CNI_CONTAINERID=a CNI_NETNS=$PWD/pods/a ./ipoibd <network";
    fs::write(host.path("before-ADD"), race).unwrap();
    host.cni("ADD", "b", json!({})).unwrap();
    assert!(host.has_link("b") && !host.has_link("a"));
    assert_eq!(host.daemon().removals, 1);

    // The daemon has counted no guest just before pod c's macvlan is made.
    host.cni("ADD", "a", json!({ "pkey": 2 })).unwrap();
    host.daemon().removal_under_way = Some("ibcni0.8002".into());
    host.cni("ADD", "c", json!({ "pkey": 2 })).unwrap();
    assert!(host.has_link("c"));
    assert_eq!(host.daemon().removals, 2);
}

#[test]
fn operations_wait_for_a_frozen_daemon_together_and_once() {
    let host = Host::new();
    for pod in ["a", "b", "c"] {
        host.cni("ADD", pod, json!({})).unwrap();
    }
    host.daemon().unanswered = Some(Vec::new());
    thread::scope(|scope| {
        let start = |command, pod| {
            let host = &host;
            scope.spawn(move || host.cni(command, pod, json!({})))
        };
        let (deletions, addition) =
            (["a", "b", "c"].map(|pod| start("DEL", pod)), start("ADD", "d"));
        while host.daemon().unanswered.as_ref().unwrap().len() < 4 {
            assert!(!deletions.iter().chain([&addition]).any(|own| own.is_finished()));
            thread::sleep(std::time::Duration::from_millis(10));
        }
        assert!(!["a", "b", "c"].iter().any(|pod| host.has_link(pod)));
        assert_eq!(deletions.map(|own| own.join().unwrap()), [const { Ok(Value::Null) }; 3]);
        assert_refused(addition.join().unwrap(), 11, "does not answer");
    });
    assert_eq!(host.daemon().unanswered.take().unwrap().len(), 4);
    host.cni("GC", "", json!({})).unwrap();
    assert_eq!(host.names(), ["ipoib0"]);
}

#[test]
fn the_released_record_and_its_pods_carry_over() {
    let host = Host::new();
    // The release marked no link, and wrote this record.
    let record = r#"{"version":1,"pods":[
        {"network":"tenant","containerID":"a","ifname":"net1","parent":"ibcni0.8001"},
        {"network":"tenant","containerID":"b","ifname":"net1","parent":"ibcni0.8001"},
        {"network":"tenant","containerID":"gone","ifname":"net1","parent":"ibcni0.8001"}]}"#;
    for pod in ["a", "b"] {
        host.cni("ADD", pod, json!({})).unwrap();
        host.sh(&format!("nsenter --net=pods/{pod} ip link set net1 alias ''"));
    }
    host.sh(&format!("echo '{record}' >run/control.sock.cni"));
    host.cni("CHECK", "a", json!({})).unwrap();
    host.delegated();
    host.cni("DEL", "a", json!({})).unwrap();
    let keep_b = json!([{ "containerID": "b", "ifname": "net1" }]);
    host.cni("GC", "", json!({ "cni.dev/valid-attachments": keep_b })).unwrap();
    assert_eq!(host.delegated_in_short(), ["DEL a with netns", "DEL gone", "GC"]);
    let kept: Value = serde_json::from_str(&host.sh("cat run/control.sock.cni")).unwrap();
    let released: Value = serde_json::from_str(record).unwrap();
    assert_eq!(kept, json!({ "version": 1, "pods": [released["pods"][1]] }));

    host.sh("rm run/control.sock.cni");
    host.cni("DEL", "b", json!({})).unwrap();
    assert_eq!((host.has_link("b"), host.names()), (false, vec!["ipoib0".into()]));
}

/// Multus looks for a regular file in its container, which has the host's `/opt/cni/bin` and no
/// `/usr/bin/ipoibd`. It then runs that file with the host's root as its own.
#[test]
fn multus_finds_and_runs_the_packages_plugin() {
    let answer = Host::new().sh(&format!(
        "mkdir root && mount -t tmpfs root root && mkdir -p root/bin root/usr/bin root/opt/cni/bin
        ln -s /usr/bin/ipoibd root/opt/cni/bin/
        install {}/../packaging/cni-plugin root/opt/cni/bin/ipoibd
        test -f root/opt/cni/bin/ipoibd -a ! -L root/opt/cni/bin/ipoibd
        for file in /bin/sh $(ldd /bin/sh ./ipoibd | grep -o '\\s/[^ ]*'); do
            mkdir -p root$(dirname $file) && cp $file root$file
        done
        touch root/usr/bin/ipoibd && mount --bind ipoibd root/usr/bin/ipoibd
        echo {{}} | CNI_COMMAND=VERSION unshare --root=root /opt/cni/bin/ipoibd",
        env!("CARGO_MANIFEST_DIR")
    ));
    assert!(answer.contains("supportedVersions"), "{answer}");
}
