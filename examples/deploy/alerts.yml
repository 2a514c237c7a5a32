# Prometheus alerting rules. The thresholds are starting points.
groups:
  - name: stowq
    rules:
      - alert: StowqNotServing
        expr: up{job="stowq"} == 0 or stowq_ready == 0
        for: 2m
      - alert: StowqDiskFull
        expr: stowq_disk_full == 1
      - alert: StowqDiskFilling
        expr: predict_linear(stowq_free_bytes[1h], 6 * 3600) < 0
        for: 15m
      - alert: StowqConsumersBehind
        expr: stowq_source_oldest_seconds > 600
        for: 5m
      - alert: StowqMessagesDying
        expr: increase(stowq_died_total[10m]) > 0
      - alert: StowqSlowDisk
        expr: histogram_quantile(0.99, rate(stowq_sync_seconds_bucket[5m])) > 0.1
        for: 10m
      - alert: StowqTurningClientsAway
        expr: >
          increase(stowq_connections_refused_total[10m]) + increase(stowq_connections_cut_total[10m])
          + increase(stowq_calls_refused_total[10m]) + increase(stowq_subscribers_dropped_total[10m]) > 0
