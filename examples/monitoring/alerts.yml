# Alerts for the library's series, the vLLM connector's and the SGLang adapter's.
# `runbook` names a section of docs/runbook.md.
groups:
  - name: kvferry
    rules:
      - alert: KvferryGroupBroken
        expr: |
          kvferry_group_broken == 1
          or vllm:kvferry_broken == 1
          or sglang:kvferry_broken == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has lost a rank, and every transfer fails"
          runbook: docs/runbook.md#a-group-is-broken

      - alert: KvferryWrongBytes
        expr: |
          increase(kvferry_repairs_total{role="receive"}[5m]) > 0
          or increase(vllm:kvferry_repairs_total[5m]) > 0
          or increase(sglang:kvferry_repairs_total[5m]) > 0
          or increase(kvferry_transfers_total{role="receive", reason=~"content|coverage"}[5m]) > 0
          or increase(vllm:kvferry_transfers_total{direction=~"receive|load", outcome=~"content|coverage"}[5m]) > 0
          or increase(sglang:kvferry_transfers_total{direction=~"receive|load", outcome=~"content|coverage"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Wrong bytes are reaching {{ $labels.instance }}"
          runbook: docs/runbook.md#wrong-bytes-arrive

      - alert: KvferryRecomputing
        expr: |
          rate(kvferry_tokens_total{outcome="refused"}[2m]) > 0
          or rate(vllm:kvferry_tokens_refused_total[2m]) > 0
          or rate(sglang:kvferry_tokens_refused_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Transfers to {{ $labels.instance }} keep failing, so it recomputes prompts or fails requests"
          runbook: docs/runbook.md#start-here

      - alert: KvferryPeerFailing
        expr: |
          rate(kvferry_peer_failures_total[2m])
            / rate(kvferry_peer_receives_total[2m]) > 0.5
          or rate(vllm:kvferry_peer_failures_total[2m])
            / rate(vllm:kvferry_peer_receives_total[2m]) > 0.5
          or rate(sglang:kvferry_peer_failures_total[2m])
            / rate(sglang:kvferry_peer_receives_total[2m]) > 0.5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Most receives of {{ $labels.instance }} from {{ $labels.peer }} fail"
          runbook: docs/runbook.md#start-here

      - alert: KvferryMismatch
        expr: |
          increase(kvferry_transfers_total{role="receive", reason=~"incompatible|prompt_mismatch"}[5m]) > 0
          or increase(vllm:kvferry_transfers_total{direction=~"receive|load", outcome=~"incompatible|prompt_mismatch"}[5m]) > 0
          or increase(sglang:kvferry_transfers_total{direction=~"receive|load", outcome=~"incompatible|prompt_mismatch"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} and a sender disagree on the model or the prompt"
          runbook: docs/runbook.md#a-pair-does-not-match

      - alert: KvferryWrongSecret
        expr: |
          increase(kvferry_wrong_secrets_total[5m]) > 0
          or increase(vllm:kvferry_wrong_secrets_total[5m]) > 0
          or increase(sglang:kvferry_wrong_secrets_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A caller of {{ $labels.instance }} does not have its secret"
          runbook: docs/runbook.md#the-secrets-differ

      - alert: KvferryOffersExpire
        expr: |
          sum without (reason) (rate(kvferry_transfers_total{role="send", reason="expired"}[5m]))
            / sum without (reason) (rate(kvferry_transfers_total{role="send"}[5m])) > 0.2
          or sum without (outcome) (rate(vllm:kvferry_transfers_total{direction="send", outcome="expired"}[5m]))
            / sum without (outcome) (rate(vllm:kvferry_transfers_total{direction="send"}[5m])) > 0.2
          or sum without (outcome) (rate(sglang:kvferry_transfers_total{direction="send", outcome="expired"}[5m]))
            / sum without (outcome) (rate(sglang:kvferry_transfers_total{direction="send"}[5m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nobody asks for many of the offers of {{ $labels.instance }}"
          runbook: docs/runbook.md#offers-expire

      - alert: KvferryCacheDamaged
        expr: |
          increase(kvferry_blocks_damaged_total[5m]) > 0
          or increase(vllm:kvferry_blocks_damaged_total[5m]) > 0
          or increase(sglang:kvferry_blocks_damaged_total[5m]) > 0
          or increase(kvferry_files_damaged_total[5m]) > 0
          or increase(vllm:kvferry_files_damaged_total[5m]) > 0
          or increase(sglang:kvferry_files_damaged_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Cached or stored KV of {{ $labels.instance }} has changed"
          runbook: docs/runbook.md#cached-kv-is-damaged

      - alert: KvferrySourceFailing
        expr: |
          rate(kvferry_source_failures_total[5m])
            / rate(kvferry_source_asks_total[5m]) > 0.5
          or rate(vllm:kvferry_source_failures_total[5m])
            / rate(vllm:kvferry_source_asks_total[5m]) > 0.5
          or rate(sglang:kvferry_source_failures_total[5m])
            / rate(sglang:kvferry_source_asks_total[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most fetches of {{ $labels.instance }} from {{ $labels.source }} fail"
          runbook: docs/runbook.md#a-source-of-fetches-fails
