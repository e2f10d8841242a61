//! Settings as people type them.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Child;

use clap::Parser;
use ipoibd::config::{Config, DeviceChoice, InterfaceTable, Source, value};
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
    let appended = [&utf16[..], b"\n"].concat();
    let big_endian: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let pasted =
        format!("\u{feff}\u{feff}{}", TYPED.replace("rdma", "rd\u{200b}ma").replace('\n', "\r"));
    let texts = [TYPED, NORMAL, &windows, &pasted].map(str::as_bytes);
    for bytes in
        texts.into_iter().chain([&utf16, &appended, &big_endian, &latin1].map(Vec::as_slice))
    {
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
    assert_eq!(load("").unwrap().interfaces, [InterfaceTable::default()]);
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

const EVERY_NODE: &str = r#"
[[interface]]
device = "mlx5_*"
addresses = ["{hostname}-ib{n}/16", "fd00::{n}:1/64"]
routes = [{ to = "default", via = "10.{n}.0.1", metric = 5 }]
optional = true

[[interface]]
device = "3B:00.1"
routes = [{ to = "default", via = "fe80::1" }, { to = "10.1.0.0/16" }, { to = "10.2.0.9" }]

[[interface]]
name = "pods"
guests_only = true
"#;

#[test]
fn patterns_placeholders_and_routes_read_back_as_themselves() {
    let normal = check(EVERY_NODE, success);
    for line in [
        r#"name = "ipoib{n}""#,
        r#"addresses = ["{hostname}-ib{n}/16", "fd00::{n}:1/64"]"#,
        r#"routes = [{ to = "default", via = "10.{n}.0.1", metric = 5 }]"#,
        "optional = true",
        r#"device = "0000:3b:00.1""#,
        r#"routes = [{ to = "::/0", via = "fe80::1" }, { to = "10.1.0.0/16" }, { to = "10.2.0.9/32" }]"#,
        "guests_only = true",
    ] {
        assert_has(&normal, &format!("\n{line}\n"));
    }
    assert_eq!(check(&normal, success), normal);
    let empty = check("interface = []", success);
    assert_eq!(check(&empty, success), empty);
}

#[test]
fn a_table_passes_through_json_unchanged() {
    for text in [EVERY_NODE, TYPED] {
        for table in ipoibd::config::read(file(text).path()).unwrap().interfaces {
            let json = serde_json::to_string(&table).unwrap();
            assert_eq!(serde_json::from_str::<InterfaceTable>(&json).unwrap(), table, "{json}");
        }
    }
}

#[test]
fn a_fault_in_a_template_or_a_route_shows_on_any_host() {
    for (line, expected) in [
        ("name = 'fabric-of-{host}'", r#""{host}" is not a placeholder"#),
        ("addresses = 'ib{n/16'", "is not a placeholder"),
        ("name = 'fifteen-letters{n}'", "1 to 15 bytes"),
        ("addresses = '{hostname}-ib'", "such as node7-ib/24"),
        ("addresses = '10.0.{n}/24'", "not an IP address"),
        ("addresses = '0x0a000001/24'", "not an IP address"),
        ("addresses = '10.0.0.1/24, fd00::1/64'", "write a list"),
        ("device = 'mlx5_[0'", "is not a pattern"),
        ("routes = ['10.1.0.0/16']", "a route is a table"),
        ("routes = [{ via = '10.0.0.1' }]", "has no `to`"),
        ("routes = [{ to = 'default', gw = '10.0.0.1' }]", "`metric`, `src`, `table` and `mtu`"),
        ("routes = [{ to = '10.1.2.3/16' }]", "write 10.1.0.0/16 for the network"),
        ("routes = [{ to = 'fd00::/8', via = '10.0.0.1' }]", "both IPv4, or both IPv6"),
        ("routes = [{ to = 'default', via = '10.0.0.1/24' }]", "with no prefix length"),
        ("routes = [{ to = 'fd00::/8', src = '10.0.0.1' }]", "has the source 10.0.0.1"),
        ("routes = [{ to = 'default', src = '10.0.0.1/24' }]", "is not a source address"),
        ("routes = [{ to = 'default', table = 'storage' }]", "the number that it has in"),
        ("routes = [{ to = 'default', table = 0 }]", "from 1 to 4294967295"),
        ("routes = [{ to = 'default', src = 'fd00::1', mtu = 1279 }]", "give 1280 or more"),
        ("routes = [{ to = 'default' }, { to = '0.0.0.0/0', mtu = 1400 }]", "differ only in"),
        ("addresses = '10.0.0.1/24'\nguests_only = true", "the host has no addresses"),
    ] {
        let error = check(format!("[[interface]]\n{line}\n"), failure);
        assert_has(&error, ", line 2: ");
        assert_has(&error, expected);
    }
}

#[test]
fn a_key_is_suggested_only_when_it_is_near() {
    for (key, expected) in [
        ("gateway", "for a gateway, write routes = "),
        ("netmask", "the keys here are name, device,"),
        ("mode", "the keys here are "),
        ("addr", "the nearest known key is `addresses`"),
        ("P_Key", "the nearest known key is `pkey`"),
        ("route", "the nearest known key is `routes`"),
        ("mut", "the nearest known key is `mtu`"),
    ] {
        assert_has(&check(format!("[[interface]]\n{key} = 1"), failure), expected);
    }
}

#[test]
fn what_is_too_large_gets_a_short_refusal() {
    let tables = |count| -> String {
        (1..=count).map(|n| format!("[[interface]]\nname='i{n}'\npkey={n:#x}\n")).collect()
    };
    assert_has(&check(tables(1024), success), "i1024");
    assert_has(&check(tables(25_000), failure), "at most 1024");

    let long = "x".repeat(1_000_000);
    let keys = "name device port pkey addresses mtu offload cpu dhcp_client_id".split(' ');
    let mut files: Vec<_> = keys.map(|key| format!("[[interface]]\n{key} = '{long}'")).collect();
    let top_keys = ["socket", "socket_group", "metrics", "include"];
    files.extend(top_keys.map(|key| format!("{key} = '{long}'")));
    files.extend([
        format!("{long} = 1"),
        format!("[[interface]]\nname = '{{{long}}}'"),
        format!("[[interface]]\npkey = '{}10'", "0".repeat(1_000_000)),
        format!("[[interface]]\nroutes = {{ {long} = 1 }}"),
        format!("[[interface]]\naddresses = [{}]", "'10.0.0.1/8',".repeat(4097)),
        format!("interface = {}", "[".repeat(1_000_000)),
    ]);
    for text in files {
        let error = check(&text, failure);
        assert!(error.len() < 700, "{} bytes for {:.40}", error.len(), text);
    }
}

#[test]
fn included_files_add_their_tables_in_name_order() {
    let root = tempfile::Builder::new().prefix("[etc]").tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(root.path().join(name), text).unwrap();
    let table = |name: &str| format!("[[interface]]\nname = '{name}'\ndevice = '{name}'\n");
    let read = || ipoibd::config::read(&root.path().join("main.toml"));
    let fault = || format!("{:#}", read().unwrap_err());

    write("main.toml", &format!("include = ['conf.d/*.toml', '*.toml']\n{}", table("main")));
    assert_eq!(read().unwrap().interfaces.len(), 1, "the directory need not exist");
    fs::create_dir_all(root.path().join("conf.d/folder.toml")).unwrap();
    for name in ["20.toml", "10.toml", ".#10.toml", "10.toml.rpmsave"] {
        write(&format!("conf.d/{name}"), &table(name));
    }
    write("conf.d/empty.toml", "# Nothing yet.\n");
    let names: Vec<_> = read().unwrap().interfaces.into_iter().map(|table| table.name).collect();
    assert_eq!(names, ["main", "10.toml", "20.toml"]);

    write("conf.d/30.toml", &table("10.toml"));
    assert_has(&fault(), "30.toml, line 2");
    assert_has(&fault(), "two interfaces are named 10.toml, here and in ");
    write("conf.d/30.toml", "include = '*'");
    assert_has(&fault(), "move `include` to the main file");
    write("main.toml", "include = 'absent.toml'");
    assert_has(&fault(), "cannot read ");
}

/// Reads `main.toml` with no right to pass over permissions, as the daemon does at a reload. The
/// result is the number of interfaces.
fn include_unprivileged(root: &Path, pattern: &str) -> Result<usize, String> {
    let main = root.join("main.toml");
    fs::write(&main, format!("include = '{pattern}'")).unwrap();
    // Capabilities belong to a thread.
    let read = std::thread::spawn(move || {
        caps::clear(None, caps::CapSet::Effective).unwrap();
        ipoibd::config::read(&main)
    });
    read.join().unwrap().map(|config| config.interfaces.len()).map_err(|error| format!("{error:#}"))
}

#[test]
fn an_include_that_is_denied_anywhere_on_its_way_is_refused() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    fs::create_dir_all(root.join("site/conf.d")).unwrap();
    fs::write(root.join("site/conf.d/a.toml"), "[[interface]]").unwrap();
    symlink("site/conf.d", root.join("link")).unwrap();
    let absolute = format!("{}/site/conf.d/*.toml", root.display());
    let patterns = ["site/conf.d/*.toml", "s*/conf.d/a.toml", "s*/*/*", "link/*.toml", "l*/a.toml"];
    for pattern in patterns.into_iter().chain([&*absolute, "site/conf.d/a.toml"]) {
        assert_eq!(include_unprivileged(root, pattern), Ok(1), "{pattern}");
        let mut denials = vec![("site/conf.d/a.toml", 0o200)];
        denials.extend(["site", "site/conf.d"].iter().flat_map(|&at| [(at, 0o000), (at, 0o600)]));
        denials.extend((!pattern.ends_with("a.toml")).then_some(("site/conf.d", 0o300)));
        for (path, mode) in denials {
            let set = |mode| fs::set_permissions(root.join(path), Permissions::from_mode(mode));
            set(mode).unwrap();
            let outcome = include_unprivileged(root, pattern);
            set(0o700).unwrap();
            let error = outcome.expect_err(&format!("{pattern} with {mode:o} on {path}"));
            assert_has(&error, "Permission denied");
            assert_has(&error, "let the daemon's user read");
        }
    }
}

#[test]
fn only_what_does_not_exist_is_left_out_of_an_include() {
    let root = tempfile::tempdir().unwrap();
    // Neither this directory's name nor its file's is UTF-8.
    let root = &root.path().join(OsStr::from_bytes(b"\xe9tc"));
    for directory in ["good", "broken"] {
        fs::create_dir_all(root.join(directory)).unwrap();
    }
    fs::write(root.join(OsStr::from_bytes(b"good/caf\xe9.toml")), "[[interface]]").unwrap();
    for (link, target) in [
        ("good/masked.toml", "/dev/null"),
        ("good/.#lock.toml", "absent"),
        ("broken/a.toml", "absent"),
        ("unmounted", "absent"),
        ("loop", "loop"),
    ] {
        symlink(target, root.join(link)).unwrap();
    }
    for (pattern, count) in [("good/*", 1), ("[gm]*/*.toml", 1), ("absent/*", 0), ("g*/absent", 0)]
    {
        assert_eq!(include_unprivileged(root, pattern), Ok(count), "{pattern}");
    }
    for (pattern, expected) in [
        ("broken/*.toml", "broken link"),
        ("b*/a.toml", "broken link"),
        ("unmounted/*.toml", "broken link"),
        ("unmounted/conf.d/*.toml", "broken link"),
        ("u*/a.toml", "broken link"),
        ("loop/*.toml", "broken link"),
        ("main.toml/*.toml", "make it a directory"),
        (&format!("{}/*", "x".repeat(300)), "File name too long"),
    ] {
        let error = include_unprivileged(root, pattern).expect_err(pattern);
        assert_has(&error, "main.toml, line 1");
        assert_has(&error, expected);
    }
}

#[test]
fn one_address_on_two_interfaces_is_a_warning() {
    let second = "[[interface]]\nname = 'b'\npkey = 1";
    for (tables, expected) in [
        (
            format!("addresses = '10.0.0.1/8'\n{second}\naddresses = '10.0.0.1/24'"),
            "both ipoib0 and b",
        ),
        (format!("addresses = '{{hostname}}/8'\n{second}\naddresses = '{{hostname}}/8'"), "both"),
        ("device = '*'\naddresses = '{hostname}/8'".into(), "put {n} in the address"),
        ("device = 'mlx5_{0,1}'".into(), "matches no adapter"),
        ("name = 'ib{host}'".into(), r#""{host}" is not a placeholder"#),
        ("device = '*'\nname = 'ib'".into(), "only the first port that matches"),
        (format!("addresses = 'fe80::1/64'\n{second}\naddresses = 'fe80::1/64'"), ""),
        ("device = '*'\naddresses = '10.{n}.0.1/16'".into(), ""),
    ] {
        let file = file(format!("[[interface]]\n{tables}"));
        let output = ipoibd("check-config").arg(file.path()).output().unwrap();
        let warnings = String::from_utf8(output.stderr).unwrap();
        assert_eq!((output.status.code(), warnings.is_empty()), (Some(0), expected.is_empty()));
        assert_has(&warnings, expected);
    }
}
