# Prometheus's alert rules for ipoibd. List this file under rule_files in prometheus.yml.
groups:
  - name: ipoibd
    rules:
      - alert: IpoibdUnreachable
        # A target counts as ipoibd's if it has shown our metrics, whatever its job is called.
        expr: up == 0 and on (job, instance) max_over_time(ipoibd_build_info[1d])
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "ipoibd on {{ $labels.instance }} does not answer"
          description: Run `systemctl status ipoibd` there.

      - alert: IpoibdRestarting
        expr: changes(process_start_time_seconds[15m]) > 2 and on (job, instance) ipoibd_build_info
        labels:
          severity: warning
        annotations:
          summary: "ipoibd on {{ $labels.instance }} keeps restarting"
          description: Run `journalctl -u ipoibd` there.

      - alert: IpoibdInterfaceDown
        # An optional interface may be down as long as it has never had an adapter.
        expr: |
          ipoibd_interface_up == 0
            unless on (job, instance, interface) (
              ipoibd_interface_optional == 1
                and on (job, instance, interface) ipoibd_interface_info{device=""}
            )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.interface }} on {{ $labels.instance }} is down"
          description: Run `ipoibd status` there for the reason.

      - alert: IpoibdInterfaceFlapping
        expr: increase(ipoibd_carrier_changes_total[15m]) > 5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.interface }} on {{ $labels.instance }} keeps losing its link"
          description: Check the cable, the switch's port and the subnet manager's log.

      - alert: IpoibdSubnetManagerUnreachable
        # A port that is down has its own alert.
        expr: |
          ipoibd_sm_reachable == 0
            and on (job, instance, device, port)
              (ipoibd_interface_info and on (job, instance, interface) ipoibd_interface_up == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The subnet manager does not answer {{ $labels.device }} on {{ $labels.instance }}"
          description: No new peer or group can be reached. Check with `sminfo` that one is running.

      - alert: IpoibdSettingsNotInForce
        expr: ipoibd_interface_problems > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.interface }} on {{ $labels.instance }} lacks an address, a route or its MTU"
          description: Run `ipoibd status` there for the cause.

      - alert: IpoibdReloadFailed
        expr: ipoibd_config_reload_success == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The last reload of ipoibd on {{ $labels.instance }} failed"
          description: Run `ipoibd reload` there for the causes.

      - alert: IpoibdAddressConflict
        expr: increase(ipoibd_address_conflicts_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "Another port claims an address of {{ $labels.interface }} on {{ $labels.instance }}"
          description: The daemon's log has that port's GUID.

      - alert: IpoibdJoinsFailing
        expr: increase(ipoibd_joins_total{outcome="failed"}[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} cannot join some multicast groups"
          description: Run `ipoibd groups` there. The subnet manager may have run out of multicast LIDs.

      - alert: IpoibdDroppingPackets
        # This leaves out the drops that are no loss. It also leaves out two losses that the kernel's
        # counters show: a link that is down has its own alert, and a bridge brings other protocols.
        expr: |
          rate(ipoibd_drops_total{
            reason!~"tx_not_for_fabric|tx_reflected|tx_guests_only|rx_no_link|rx_own_multicast|rx_standby|rx_guests_only|tx_no_link|.x_unsupported"
          }[5m]) > 10
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.interface }} on {{ $labels.instance }} drops packets as {{ $labels.reason }}"
          description: The manual's page on monitoring explains each reason.

      - alert: IpoibdReceiveRingEmpty
        expr: rate(ipoibd_rx_ring_empty_total[5m]) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.interface }} on {{ $labels.instance }} receives more than it can take"
          description: The adapter is dropping packets. Raise `rx_buffers` or `workers`.
