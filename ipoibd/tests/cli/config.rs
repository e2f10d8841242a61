//! Settings as people type them.

use std::io::Write;
use std::process::Child;

use clap::Parser;
use ipoibd::config::{Config, DeviceChoice, InterfaceConfig, Source, value};
use tempfile::NamedTempFile;
use wire::{Guid, PKey};

use crate::mock::{assert_has, failure, ipoibd, success};

const TYPED: &str = r#"# Nœud 7
metrics = "localhost:9750"
audit_interval = 0
socket_group = "rdma"

[[interface]]
device = "0002:C903:00A1:B2C3"
pkey = 0x1
addresses = "FD00:0::2/64"
offload = "off"
dhcp_client_id = "20:0:2:C9"

[[interface]]
name = 'a"b'
port = "2"
mtu = 1_500
cpu = 3
busy_poll = 50
shared = true
"#;

const NORMAL: &str = r#"socket = "/run/ipoibd/control.sock"
socket_group = "rdma"
metrics = "127.0.0.1:9750"
audit_interval = 0

[[interface]]
name = "ipoib0"
device = "0x0002c90300a1b2c3"
pkey = "0x8001"
addresses = ["fd00::2/64"]
offload = false
persist = false
wait_for_device = false
shared = false
dhcp_client_id = "20:00:02:c9"
busy_poll = 100

[[interface]]
name = "a\"b"
port = 2
addresses = []
mtu = 1500
offload = true
persist = false
wait_for_device = false
shared = true
cpu = 3
dhcp_client_id = "default"
busy_poll = 50
"#;

fn file(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    file
}

fn check(bytes: impl AsRef<[u8]>, outcome: fn(Child) -> String) -> String {
    let file = file(bytes);
    outcome(ipoibd("check-config").arg(file.path()).spawn().unwrap())
}

fn load(flags: &str) -> anyhow::Result<Config> {
    #[derive(Parser)]
    struct Run {
        #[command(flatten)]
        source: Source,
    }
    Run::try_parse_from(["run"].into_iter().chain(flags.split_whitespace()))?.source.load()
}

#[test]
fn every_way_of_saving_a_file_gives_the_normal_form() {
    let windows = format!("\u{feff}{}", TYPED.replace('\n', "\r\n").replace(" =", "\u{a0}="));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = [b"# caf\xe9\n", TYPED.as_bytes()].concat();
    for bytes in [TYPED.as_bytes(), NORMAL.as_bytes(), windows.as_bytes(), &utf16, &latin1] {
        assert_eq!(check(bytes, success), NORMAL);
    }
}

#[test]
fn a_fault_names_its_line_and_its_cure() {
    for (lines, number, expected) in [
        ("adress = '10.0.0.1/24'", 2, "the nearest known key is `addresses`"),
        ("wait-for-device = true", 2, "the nearest known key is `wait_for_device`"),
        ("metrics = '[::]:1'", 2, "move it above the first [[interface]] line"),
        ("pkey = 8001", 2, "write 0x8001 if it is hexadecimal, or 0x1f41 if it is decimal"),
        ("pkey = ffff", 2, "\"quotes\""),
        ("mtu = 65520", 2, "from 68 to 4092"),
        ("mtu = 1500.5", 2, "a whole number"),
        ("port = 0", 2, "from 1 to 254"),
        ("port = [1]", 2, "takes no array"),
        ("port = 1\nport = 1", 3, "duplicate key"),
        ("name = \"a\\u001bb\"", 2, "is not an interface name"),
        ("name = 'sixteen-letters!'", 2, "1 to 15 bytes"),
        ("addresses = [\n'10.0.0.1/24',\n'10.0.0.2']", 4, "like 10.0.0.2/24"),
        ("[[interface]]\npkey = 1", 2, "two interfaces are named ipoib0"),
        (
            "pkey = 1\n[[interface]]\nname = 'b'\npkey = 32769\nport = 1",
            5,
            "same port and partition",
        ),
    ] {
        let error = check(format!("\u{feff}[[interface]]\r\n{lines}\n"), failure);
        assert_has(&error, &format!(", line {number}: "));
        assert_has(&error, expected);
    }
    assert_has(&check("[interface]", failure), "in double brackets");
    assert_has(&check("", failure), "has no interface");
    assert_has(&check(b"[[interface]]\nname = 'caf\xe9'", failure), "not valid UTF-8");
}

#[test]
fn a_file_may_have_one_mebibyte() {
    let padded = |len: usize| format!("[[interface]]\n{}", "#".repeat(len - 14));
    assert_has(&check(padded(1 << 20), success), "ipoib0");
    assert_has(&check(padded((1 << 20) + 1), failure), "larger than 1 MiB");
    assert_has(&failure(ipoibd("check-config /dev/zero").spawn().unwrap()), "larger than 1 MiB");
}

#[test]
fn a_guid_may_be_copied_from_any_tool() {
    for text in [
        "0x0002c90300a1b2c3",
        "0002c90300a1b2c3",
        "0002:c903:00a1:b2c3",
        "00:02:c9:03:00:a1:b2:c3",
        "fe80:0000:0000:0000:0002:c903:00a1:b2c3",
        "fe80::2:c903:a1:b2c3",
        "80:00:00:48:fe:80:00:00:00:00:00:00:00:02:c9:03:00:a1:b2:c3",
    ] {
        let expected = Ok(DeviceChoice::Guid(Guid(0x0002_c903_00a1_b2c3)));
        assert_eq!(value::device(text), expected);
        assert_eq!(value::device(&text.to_uppercase()), expected);
    }
    assert_eq!(value::device("efa0"), Ok(DeviceChoice::Name("efa0".into())));
    for text in ["", "0x", "0x0", "0xnope", "0002:c903:00a1", "02:00:00:a1:b2:c3", "../x"] {
        assert!(value::device(text).is_err(), "{text}");
    }
}

#[test]
fn a_pkey_is_never_guessed() {
    for text in ["0x8001", "0X1", "32769", "1", "0001"] {
        assert_eq!(value::pkey(text), Ok(PKey(0x8001)), "{text}");
    }
    for text in ["ffff", "7FFF", "65535", "0x7fff"] {
        assert_eq!(value::pkey(text), Ok(PKey::DEFAULT), "{text}");
    }
    for text in ["8001", "10", "8000", "0", "0x8000", "32768", "65536", "0x10001", "-1", "+1", ""] {
        assert!(value::pkey(text).is_err(), "{text}");
    }
}

#[test]
fn flags_mean_what_the_keys_do() {
    assert_eq!(load("").unwrap().interfaces, [InterfaceConfig::default()]);
    let file = file(NORMAL);
    let from_file = load(&format!("--config {}", file.path().display())).unwrap();
    let first = load(
        "--device 0002c90300a1b2c3 --pkey 1 --address fd00::2/64 --offload off \
         --dhcp-client-id 20:00:02:c9 --metrics 127.0.0.1:9750 --audit-interval 0 \
         --socket-group rdma",
    );
    let mut from_flags = first.unwrap();
    let second = load("--name a\"b --port 2 --mtu 1500 --cpu 3 --busy-poll 50 --shared");
    from_flags.interfaces.extend(second.unwrap().interfaces);
    assert_eq!(from_flags, from_file);
}

#[test]
fn flags_apply_over_a_file() {
    let file = file(NORMAL);
    let with = |flags| load(&format!("--config {} {flags}", file.path().display()));
    let config = with("--persist --wait-for-device --socket here --metrics [::1]:1").unwrap();
    assert!(config.interfaces.iter().all(|each| each.persist && each.wait_for_device));
    assert_eq!((config.socket, config.metrics), ("here".into(), "[::1]:1".parse().ok()));
    for flag in ["--pkey 1", "--name b", "--shared"] {
        assert_has(&with(flag).unwrap_err().to_string(), "cannot be used with");
    }
}
