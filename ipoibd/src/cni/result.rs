//! The result of an ADD (CNI specification, section 5). It stays JSON, so that fields that we do
//! not know pass through.

use serde_json::Value;

use super::request::Object;

fn list<'a>(result: &'a Object, key: &str) -> &'a [Value] {
    result.get(key).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// Before version 0.3.0, a result has `ip4` and `ip6` in place of `ips`.
pub fn has_ipv6(result: &Object) -> bool {
    let is_ipv6 = |ip: &Value| ip["address"].as_str().is_some_and(|own| own.contains(':'));
    result.contains_key("ip6") || list(result, "ips").iter().any(is_ipv6)
}

/// Puts what the earlier plugins of a chain have made in front of our own result.
pub fn chain(previous: &Object, mut own: Object) -> Object {
    let offset = list(previous, "interfaces").len() as u64;
    for ip in own.get_mut("ips").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(index) = ip["interface"].as_u64() {
            ip["interface"] = index.saturating_add(offset).into();
        }
    }
    let mut chained = previous.clone();
    for (key, value) in own {
        let value = match value {
            Value::Array(own) => [list(previous, &key), &own].concat().into(),
            // macvlan writes `"dns": {}` when it has nothing to say.
            Value::Object(own) if own.is_empty() => continue,
            other => other,
        };
        chained.insert(key, value);
    }
    chained
}

/// Drops the addresses that the result gives to interfaces other than `ifname`.
pub fn keep_addresses_of(result: &mut Value, ifname: &str) {
    let interfaces = result["interfaces"].clone();
    let is_ours = |ip: &Value| {
        let index = ip["interface"].as_u64().and_then(|index| usize::try_from(index).ok());
        index.is_none_or(|index| interfaces[index]["name"] == ifname)
    };
    if let Some(Value::Array(ips)) = result.get_mut("ips") {
        ips.retain(is_ours);
    }
}
