use super::*;

fn report() -> Report {
    let setting =
        Setting { baseline: "veth-per-packet", targets: targets::HOST, ..Setting::default() };
    let mut report = Report { setting, ..Report::default() };
    report.machine.cpu = "A <&> B".into();
    for sample in [12.0, 30.0, 11.0] {
        report.add("tcp", "Gbit/s", "ipoibd", sample);
        report.add("rtt", "µs", "ipoibd", 21.0);
        report.add("rtt", "µs", "socat", 20.0);
        report.add("memory", "MiB", "ipoibd", 31.0);
        report.add("tcp", "Gbit/s", "veth-per-packet", 10.0);
        report.add("tcp", "Gbit/s", "ipoibd@4092", 30.0);
        report.add("tcp", "Gbit/s", "veth-per-packet@4092", 20.0);
        report.add("tcp", "Gbit/s", "previous", 1.0);
    }
    report.compare();
    report
}

#[test]
fn quantiles_interpolate() {
    assert_eq!(
        [0.0, 0.5, 1.0].map(|share| quantile(&[4.0, 1.0, 3.0, 2.0], share)),
        [1.0, 2.5, 4.0]
    );
    assert_eq!(quantile(&[7.0], 0.99), 7.0);
}

#[test]
fn figures_have_three_digits() {
    assert_eq!([0.4351, 12.34, 1234.6, 0.0].map(figure), ["0.435", "12.3", "1235", "0.0000"]);
}

#[test]
fn ratios_are_of_medians_at_the_same_mtu() {
    let ratios: Vec<_> = report().series.iter().map(|series| series.ratio).collect();
    assert_eq!(ratios, [Some(1.2), Some(1.0), Some(1.5), Some(1.0), Some(0.1), None, None, None]);
}

#[test]
fn a_target_is_met_missed_or_not_measured() {
    let setting = Setting { baseline: "kernel", targets: targets::LAB, ..Setting::default() };
    let mut report = Report { setting, ..Report::default() };
    for metric in ["redis", "tcp", "rtt"] {
        report.add(metric, "", "ipoibd", 3.0);
        report.add(metric, "", "kernel", 2.0);
    }
    report.add("http", "", "ipoibd", 3.0);
    report.compare();
    let met = |name: &str| report.targets.iter().find(|verdict| verdict.name == name).unwrap().met;
    assert_eq!(met("redis: ipoibd / kernel"), Some(true));
    assert_eq!(met("tcp: ipoibd / kernel"), Some(false));
    assert_eq!(met("rtt: ipoibd / kernel"), Some(true));
    assert_eq!(met("http: ipoibd / kernel"), None);
}

#[test]
fn the_table_shows_median_range_spread_and_ratio() {
    let table = table::render(&report()).unwrap();
    let row = table.lines().find(|line| line.starts_with("  ipoibd ")).unwrap();
    assert_eq!(crate::process::words(row), ["ipoibd", "12.0", "11.0", "30.0", "158%", "1.20"]);
}

#[test]
fn the_chart_has_a_bar_for_each_link_and_escapes_text() {
    let chart = chart::render(&report()).unwrap();
    assert_eq!(chart.matches("<rect class=").count(), 7);
    assert!(chart.contains("A &lt;&amp;> B"));
}
