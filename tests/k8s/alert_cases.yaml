# Unit tests for `promtool test rules`. The model `good` and the key `calm` are below every threshold.
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'headrace:model_ready{model_name="good", replica="a"}', values: 1+0x30 stale}
      - {series: 'headrace:model_ready{model_name="good", replica="b"}', values: 0+0x30 stale}
      - {series: 'headrace:model_ready{model_name="bad", replica="a"}', values: 0+0x30 stale}
      - {series: 'headrace:requests_total{model_name="good", key_name="calm", status="200"}', values: 0+80x30}
      - {series: 'headrace:requests_total{model_name="good", key_name="calm", status="400"}', values: 0+18x30}
      - {series: 'headrace:requests_total{model_name="good", key_name="calm", status="429"}', values: 0+1x30}
      - {series: 'headrace:requests_total{model_name="good", key_name="calm", status="500"}', values: 0+1x30}
      - {series: 'headrace:requests_total{model_name="bad", key_name="busy", status="200"}', values: 0+50x30}
      - {series: 'headrace:requests_total{model_name="bad", key_name="busy", status="429"}', values: 0+25x30}
      - {series: 'headrace:requests_total{model_name="bad", key_name="busy", status="503"}', values: 0+25x30}
      - {series: 'headrace:failovers_total{model_name="good"}', values: 3+0x30}
      - {series: 'headrace:failovers_total{model_name="bad"}', values: 0+0x4 1+0x25}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="good", le="10.0"}', values: 0+99x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="good", le="20.0"}', values: 0+100x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="good", le="+Inf"}', values: 0+100x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="bad", le="10.0"}', values: 0+90x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="bad", le="20.0"}', values: 0+100x30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{model_name="bad", le="+Inf"}', values: 0+100x30}
      - {series: 'vllm:num_preemptions_total{model_name="good"}', values: 0+1x30}
      - {series: 'vllm:request_success_total{model_name="good"}', values: 0+100x30}
      - {series: 'vllm:num_preemptions_total{model_name="bad"}', values: 0+10x30}
      - {series: 'vllm:request_success_total{model_name="bad"}', values: 0+100x30}
    alert_rule_test:
      - {alertname: HeadraceDown, eval_time: 33m}
      - alertname: HeadraceDown
        eval_time: 37m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus cannot scrape /metrics. Check the server and the scrape's API key.
      - {alertname: HeadraceModelNotReady, eval_time: 10m}
      - alertname: HeadraceModelNotReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: bad}
            exp_annotations: {summary: bad has no ready replica. /health has the cause.}
      - alertname: HeadraceServerErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model_name: bad}
            exp_annotations: {summary: 25% of the requests for bad fail.}
      - alertname: HeadraceFailovers
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations: {summary: A replica of bad has failed. The log has the cause.}
      - {alertname: HeadraceFailovers, eval_time: 20m}
      - alertname: HeadraceSlowFirstToken
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations: {summary: The p95 TTFT of bad is over 10 s. Add replicas.}
      - alertname: HeadracePreemptions
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: bad}
            exp_annotations: {summary: "The KV cache of bad is too small. Enlarge it, or add replicas."}
      - alertname: HeadraceKeyThrottled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: info, key_name: busy}
            exp_annotations: {summary: 25% of the requests of the key busy get a 429.}
