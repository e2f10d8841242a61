# Run with `promtool test rules`. In each test, the instance "good" must raise nothing.
rule_files: [../alerts.yml]

tests:
  - name: the daemon's alerts ignore other exporters
    interval: 1m
    input_series:
      - {series: 'up{instance="bad"}', values: 1x4 0x15}
      - {series: 'ipoibd_build_info{instance="bad"}', values: 1x4 stale}
      - {series: 'ipoibd_build_info{instance="restarts"}', values: 1x20}
      - {series: 'process_start_time_seconds{instance="restarts"}', values: 100+60x20}
      - {series: 'ipoibd_config_reload_success{instance="restarts"}', values: 1x4 0x15}
      - {series: 'up{instance="good"}', values: 1x18 0 1}
      - {series: 'ipoibd_build_info{instance="good"}', values: 1x20}
      - {series: 'process_start_time_seconds{instance="good"}', values: 100x18 200 200}
      - {series: 'ipoibd_config_reload_success{instance="good"}', values: 1x20}
      - {series: 'up{instance="other"}', values: 0x20}
      - {series: 'process_start_time_seconds{instance="other"}', values: 100+60x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="IpoibdUnreachable", instance="bad"}', value: 1}
          - {labels: '{alertname="IpoibdRestarting", instance="restarts"}', value: 1}
          - {labels: '{alertname="IpoibdReloadFailed", instance="restarts"}', value: 1}

  - name: an optional interface counts once it has had an adapter
    interval: 1m
    input_series:
      - {series: 'ipoibd_interface_up{instance="good", interface="a"}', values: 0x5}
      - {series: 'ipoibd_interface_optional{instance="good", interface="a"}', values: 1x5}
      - {series: 'ipoibd_interface_info{instance="good", interface="a"}', values: 1x5}
      - {series: 'ipoibd_interface_up{instance="lost", interface="a"}', values: 0x5}
      - {series: 'ipoibd_interface_optional{instance="lost", interface="a"}', values: 1x5}
      - {series: 'ipoibd_interface_info{instance="lost", interface="a", device="d"}', values: 1x5}
      - {series: 'ipoibd_interface_up{instance="required", interface="a"}', values: 0x5}
      - {series: 'ipoibd_interface_optional{instance="required", interface="a"}', values: 0x5}
      - {series: 'ipoibd_interface_info{instance="required", interface="a"}', values: 1x5}
    alert_rule_test:
      - {alertname: IpoibdInterfaceDown, eval_time: 1m, exp_alerts: []}
      - alertname: IpoibdInterfaceDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: lost, interface: a}
            exp_annotations:
              summary: a on lost is down
              description: Run `ipoibd status` there for the reason.
          - exp_labels: {severity: critical, instance: required, interface: a}
            exp_annotations:
              summary: a on required is down
              description: Run `ipoibd status` there for the reason.

  - name: a pulled cable is not blamed on the subnet manager
    interval: 1m
    input_series:
      - {series: 'ipoibd_sm_reachable{instance="bad", device="d", port="1"}', values: 0x5}
      - {series: 'ipoibd_interface_info{instance="bad", interface="a", device="d", port="1"}', values: 1x5}
      - {series: 'ipoibd_interface_up{instance="bad", interface="a"}', values: 1x5}
      - {series: 'ipoibd_sm_reachable{instance="good", device="d", port="1"}', values: 1 1 0 1 1 1}
      - {series: 'ipoibd_interface_info{instance="good", interface="a", device="d", port="1"}', values: 1x5}
      - {series: 'ipoibd_interface_up{instance="good", interface="a"}', values: 1x5}
      - {series: 'ipoibd_sm_reachable{instance="cable", device="d", port="1"}', values: 0x5}
      - {series: 'ipoibd_interface_info{instance="cable", interface="a", device="d", port="1"}', values: 1x5}
      - {series: 'ipoibd_interface_up{instance="cable", interface="a"}', values: 0x5}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="IpoibdSubnetManagerUnreachable", instance="bad"}', value: 1}
          - {labels: '{alertname="IpoibdInterfaceDown", instance="cable"}', value: 1}

  - name: counters alert when they grow for long, and a conflict at once
    interval: 1m
    input_series:
      - {series: 'ipoibd_carrier_changes_total{instance="bad"}', values: 0+1x30}
      - {series: 'ipoibd_interface_problems{instance="bad"}', values: 1x30}
      - {series: 'ipoibd_address_conflicts_total{instance="bad"}', values: 0x28 1 1}
      - {series: 'ipoibd_joins_total{instance="bad", outcome="failed"}', values: 0+1x30}
      - {series: 'ipoibd_drops_total{instance="bad", reason="tx_no_path"}', values: 0+6000x30}
      - {series: 'ipoibd_rx_ring_empty_total{instance="bad"}', values: 0+600x30}
      - {series: 'ipoibd_carrier_changes_total{instance="good"}', values: 1x25 3x4}
      - {series: 'ipoibd_interface_problems{instance="good"}', values: 0x28 1 1}
      - {series: 'ipoibd_address_conflicts_total{instance="good"}', values: 0 1x29}
      - {series: 'ipoibd_joins_total{instance="good", outcome="failed"}', values: 0x27 5x2}
      - {series: 'ipoibd_joins_total{instance="good", outcome="joined"}', values: 0+9x30}
      - {series: 'ipoibd_drops_total{instance="good", reason="rx_own_multicast"}', values: 0+6000x30}
      - {series: 'ipoibd_rx_ring_empty_total{instance="good"}', values: 0+1x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="IpoibdInterfaceFlapping", instance="bad"}', value: 1}
          - {labels: '{alertname="IpoibdSettingsNotInForce", instance="bad"}', value: 1}
          - {labels: '{alertname="IpoibdAddressConflict", instance="bad"}', value: 1}
          - {labels: '{alertname="IpoibdJoinsFailing", instance="bad"}', value: 1}
          - {labels: '{alertname="IpoibdDroppingPackets", instance="bad"}', value: 1}
          - {labels: '{alertname="IpoibdReceiveRingEmpty", instance="bad"}', value: 1}
