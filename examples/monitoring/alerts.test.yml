# promtool test rules alerts.test.yml
# Each case has the same trouble in the library, vLLM and SGLang, so each of its alerts fires three times.
rule_files: [alerts.yml]
tests:
  - name: healthy traffic, with disconnects, misses and a few offers that nobody takes
    interval: 1m
    input_series:
      - {series: 'kvferry_transfers_total{instance="library", role="receive", reason="verified"}', values: 0+60x20}
      - {series: 'vllm:kvferry_transfers_total{instance="vllm", direction="receive", outcome="verified"}', values: 0+60x20}
      - {series: 'sglang:kvferry_transfers_total{instance="sglang", direction="receive", outcome="verified"}', values: 0+60x20}
      - {series: 'kvferry_transfers_total{instance="library", role="receive", reason="cancelled"}', values: 0+60x20}
      - {series: 'vllm:kvferry_transfers_total{instance="vllm", direction="receive", outcome="cancelled"}', values: 0+60x20}
      - {series: 'sglang:kvferry_transfers_total{instance="sglang", direction="receive", outcome="cancelled"}', values: 0+60x20}
      - {series: 'kvferry_transfers_total{instance="library", role="receive", reason="miss"}', values: 0+60x20}
      - {series: 'vllm:kvferry_transfers_total{instance="vllm", direction="receive", outcome="miss"}', values: 0+60x20}
      - {series: 'sglang:kvferry_transfers_total{instance="sglang", direction="receive", outcome="miss"}', values: 0+60x20}
      - {series: 'kvferry_transfers_total{instance="library", role="send", reason="verified"}', values: 0+60x20}
      - {series: 'vllm:kvferry_transfers_total{instance="vllm", direction="send", outcome="verified"}', values: 0+60x20}
      - {series: 'sglang:kvferry_transfers_total{instance="sglang", direction="send", outcome="verified"}', values: 0+60x20}
      - {series: 'kvferry_transfers_total{instance="library", role="send", reason="cancelled"}', values: 0+60x20}
      - {series: 'vllm:kvferry_transfers_total{instance="vllm", direction="send", outcome="cancelled"}', values: 0+60x20}
      - {series: 'sglang:kvferry_transfers_total{instance="sglang", direction="send", outcome="cancelled"}', values: 0+60x20}
      - {series: 'kvferry_transfers_total{instance="library", role="send", reason="expired"}', values: 0+1x20}
      - {series: 'vllm:kvferry_transfers_total{instance="vllm", direction="send", outcome="expired"}', values: 0+1x20}
      - {series: 'sglang:kvferry_transfers_total{instance="sglang", direction="send", outcome="expired"}', values: 0+1x20}
      - {series: 'kvferry_tokens_total{instance="library", outcome="cancelled"}', values: 0+60x20}
      - {series: 'vllm:kvferry_tokens_cancelled_total{instance="vllm"}', values: 0+60x20}
      - {series: 'sglang:kvferry_tokens_cancelled_total{instance="sglang"}', values: 0+60x20}
      - {series: 'kvferry_tokens_total{instance="library", outcome="missed"}', values: 0+60x20}
      - {series: 'vllm:kvferry_tokens_missed_total{instance="vllm"}', values: 0+60x20}
      - {series: 'sglang:kvferry_tokens_missed_total{instance="sglang"}', values: 0+60x20}
      - {series: 'kvferry_tokens_total{instance="library", outcome="refused"}', values: 0x20}
      - {series: 'vllm:kvferry_tokens_refused_total{instance="vllm"}', values: 0x20}
      - {series: 'sglang:kvferry_tokens_refused_total{instance="sglang"}', values: 0x20}
      - {series: 'kvferry_peer_receives_total{instance="library", peer="p"}', values: 0+60x20}
      - {series: 'vllm:kvferry_peer_receives_total{instance="vllm", peer="p"}', values: 0+60x20}
      - {series: 'sglang:kvferry_peer_receives_total{instance="sglang", peer="p"}', values: 0+60x20}
      - {series: 'kvferry_peer_failures_total{instance="library", peer="p"}', values: 0x20}
      - {series: 'vllm:kvferry_peer_failures_total{instance="vllm", peer="p"}', values: 0x20}
      - {series: 'sglang:kvferry_peer_failures_total{instance="sglang", peer="p"}', values: 0x20}
      - {series: 'kvferry_source_asks_total{instance="library", source="p"}', values: 0+60x20}
      - {series: 'vllm:kvferry_source_asks_total{instance="vllm", source="p"}', values: 0+60x20}
      - {series: 'sglang:kvferry_source_asks_total{instance="sglang", source="p"}', values: 0+60x20}
      - {series: 'kvferry_source_failures_total{instance="library", source="p"}', values: 0x20}
      - {series: 'vllm:kvferry_source_failures_total{instance="vllm", source="p"}', values: 0x20}
      - {series: 'sglang:kvferry_source_failures_total{instance="sglang", source="p"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: a lost rank
    interval: 1m
    input_series:
      - {series: 'kvferry_group_broken{instance="library"}', values: 1x20}
      - {series: 'vllm:kvferry_broken{instance="vllm"}', values: 1x20}
      - {series: 'sglang:kvferry_broken{instance="sglang"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryGroupBroken"}', value: 3}

  - name: repairs
    interval: 1m
    input_series:
      - {series: 'kvferry_repairs_total{instance="library", role="receive"}', values: 0+1x20}
      - {series: 'vllm:kvferry_repairs_total{instance="vllm"}', values: 0+1x20}
      - {series: 'sglang:kvferry_repairs_total{instance="sglang"}', values: 0+1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryWrongBytes"}', value: 3}

  - name: wrong bytes that were not repaired
    interval: 1m
    input_series:
      - {series: 'kvferry_transfers_total{instance="library", role="receive", reason="content"}', values: 0+1x20}
      - {series: 'vllm:kvferry_transfers_total{instance="vllm", direction="receive", outcome="content"}', values: 0+1x20}
      - {series: 'sglang:kvferry_transfers_total{instance="sglang", direction="receive", outcome="content"}', values: 0+1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryWrongBytes"}', value: 3}

  - name: a dead sender
    interval: 1m
    input_series:
      - {series: 'kvferry_peer_receives_total{instance="library", peer="p"}', values: 0+60x20}
      - {series: 'vllm:kvferry_peer_receives_total{instance="vllm", peer="p"}', values: 0+60x20}
      - {series: 'sglang:kvferry_peer_receives_total{instance="sglang", peer="p"}', values: 0+60x20}
      - {series: 'kvferry_peer_failures_total{instance="library", peer="p"}', values: 0+60x20}
      - {series: 'vllm:kvferry_peer_failures_total{instance="vllm", peer="p"}', values: 0+60x20}
      - {series: 'sglang:kvferry_peer_failures_total{instance="sglang", peer="p"}', values: 0+60x20}
      - {series: 'kvferry_tokens_total{instance="library", outcome="refused"}', values: 0+60x20}
      - {series: 'vllm:kvferry_tokens_refused_total{instance="vllm"}', values: 0+60x20}
      - {series: 'sglang:kvferry_tokens_refused_total{instance="sglang"}', values: 0+60x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryPeerFailing"}', value: 3}
          - {labels: '{alertname="KvferryRecomputing"}', value: 3}

  - name: other weights
    interval: 1m
    input_series:
      - {series: 'kvferry_transfers_total{instance="library", role="receive", reason="incompatible"}', values: 0+1x20}
      - {series: 'vllm:kvferry_transfers_total{instance="vllm", direction="receive", outcome="incompatible"}', values: 0+1x20}
      - {series: 'sglang:kvferry_transfers_total{instance="sglang", direction="receive", outcome="incompatible"}', values: 0+1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryMismatch"}', value: 3}

  - name: another secret
    interval: 1m
    input_series:
      - {series: 'kvferry_wrong_secrets_total{instance="library"}', values: 0+60x20}
      - {series: 'vllm:kvferry_wrong_secrets_total{instance="vllm"}', values: 0+60x20}
      - {series: 'sglang:kvferry_wrong_secrets_total{instance="sglang"}', values: 0+60x20}
      - {series: 'kvferry_transfers_total{instance="library", role="send", reason="expired"}', values: 0+60x20}
      - {series: 'vllm:kvferry_transfers_total{instance="vllm", direction="send", outcome="expired"}', values: 0+60x20}
      - {series: 'sglang:kvferry_transfers_total{instance="sglang", direction="send", outcome="expired"}', values: 0+60x20}
      - {series: 'kvferry_transfers_total{instance="library", role="send", reason="verified"}', values: 0+60x20}
      - {series: 'vllm:kvferry_transfers_total{instance="vllm", direction="send", outcome="verified"}', values: 0+60x20}
      - {series: 'sglang:kvferry_transfers_total{instance="sglang", direction="send", outcome="verified"}', values: 0+60x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryOffersExpire"}', value: 3}
          - {labels: '{alertname="KvferryWrongSecret"}', value: 3}

  - name: damaged blocks
    interval: 1m
    input_series:
      - {series: 'kvferry_blocks_damaged_total{instance="library"}', values: 0+1x20}
      - {series: 'vllm:kvferry_blocks_damaged_total{instance="vllm"}', values: 0+1x20}
      - {series: 'sglang:kvferry_blocks_damaged_total{instance="sglang"}', values: 0+1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryCacheDamaged"}', value: 3}

  - name: damaged files
    interval: 1m
    input_series:
      - {series: 'kvferry_files_damaged_total{instance="library"}', values: 0+1x20}
      - {series: 'vllm:kvferry_files_damaged_total{instance="vllm"}', values: 0+1x20}
      - {series: 'sglang:kvferry_files_damaged_total{instance="sglang"}', values: 0+1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferryCacheDamaged"}', value: 3}

  - name: a dead source
    interval: 1m
    input_series:
      - {series: 'kvferry_source_asks_total{instance="library", source="p"}', values: 0+60x20}
      - {series: 'vllm:kvferry_source_asks_total{instance="vllm", source="p"}', values: 0+60x20}
      - {series: 'sglang:kvferry_source_asks_total{instance="sglang", source="p"}', values: 0+60x20}
      - {series: 'kvferry_source_failures_total{instance="library", source="p"}', values: 0+60x20}
      - {series: 'vllm:kvferry_source_failures_total{instance="vllm", source="p"}', values: 0+60x20}
      - {series: 'sglang:kvferry_source_failures_total{instance="sglang", source="p"}', values: 0+60x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvferrySourceFailing"}', value: 3}
