# For the Prometheus Operator. Add the labels that your Prometheus selects. Without the operator, `spec` is a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: headrace
spec:
  groups:
    - name: headrace
      rules:
        - alert: HeadraceDown
          expr: absent(headrace:model_ready)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: Prometheus cannot scrape /metrics. Check the server and the scrape's API key.
        - alert: HeadraceModelNotReady
          expr: max by (model_name) (headrace:model_ready) == 0
          for: 15m  # longer than a model load
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.model_name }} has no ready replica. /health has the cause."
        - alert: HeadraceServerErrors
          expr: |
            sum by (model_name) (rate(headrace:requests_total{status=~"5.."}[5m]))
              / sum by (model_name) (rate(headrace:requests_total[5m])) > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model_name }} fail."
        - alert: HeadraceFailovers
          expr: sum by (model_name) (increase(headrace:failovers_total[10m])) > 0
          labels: {severity: warning}
          annotations:
            summary: "A replica of {{ $labels.model_name }} has failed. The log has the cause."
        - alert: HeadraceSlowFirstToken
          expr: |
            histogram_quantile(0.95, sum by (model_name, le) (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 10
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "The p95 TTFT of {{ $labels.model_name }} is over 10 s. Add replicas."
        - alert: HeadracePreemptions
          expr: |
            sum by (model_name) (rate(vllm:num_preemptions_total[5m]))
              / sum by (model_name) (rate(vllm:request_success_total[5m])) > 0.05
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The KV cache of {{ $labels.model_name }} is too small. Enlarge it, or add replicas."
        - alert: HeadraceKeyThrottled
          expr: |
            sum by (key_name) (rate(headrace:requests_total{status="429"}[5m]))
              / sum by (key_name) (rate(headrace:requests_total[5m])) > 0.2
          for: 15m
          labels: {severity: info}
          annotations:
            summary: "{{ $value | humanizePercentage }} of the requests of the key {{ $labels.key_name }} get a 429."
