# Prometheus alerting rules for `markprobe watch`. Add this file to `rule_files`, and scrape the address of
# `markprobe serve analysis --metrics HOST:PORT`. The thresholds assume one check per day.
groups:
  - name: markprobe
    rules:
      - alert: WatermarkExpectationNotMet
        expr: markprobe_watch_expectation_met == 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.target }} is not {{ $labels.expected }}."
      - alert: WatermarkLost
        expr: markprobe_watch_alert == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.target }} has an unresolved {{ $labels.event }} event."
      - alert: WatermarkCheckFailing
        expr: markprobe_watch_last_check_success == 0
        for: 26h
        labels:
          severity: warning
        annotations:
          summary: "The last two checks of {{ $labels.target }} returned no result."
      - alert: WatermarkCheckOverdue
        expr: time() - markprobe_watch_last_check_timestamp_seconds > 26 * 3600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.target }} has not been checked for 26 hours."
      - alert: WatermarkMetricsAbsent
        expr: absent(markprobe_watch_last_check_timestamp_seconds)
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The analysis service is unreachable, or has no checks."
