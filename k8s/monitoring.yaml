# For the Prometheus Operator. Add the labels that your Prometheus selects to both objects.
# /metrics aggregates all replicas, so scrape the Service as one target instead of each pod.
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  name: headrace
spec:
  staticConfigs:
    - targets: ["headrace-serve-svc.default.svc:8000"]  # change `default` to your namespace
  metricsPath: /metrics
  authorization:
    credentials: {name: headrace, key: metrics-key}
---
# Ray's metrics for nodes, actors and Serve.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: headrace-ray
spec:
  selector:
    matchLabels: {app: headrace}
  podMetricsEndpoints:
    - port: metrics
