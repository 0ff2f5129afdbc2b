# kube-prometheus-stack reads only what has the name of its Helm release as the label `release`.
# KubeRay's installer calls it `prometheus`. If `helm list -A` shows another, change both labels.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: volery
  labels: {release: prometheus}
spec:
  selector:
    matchLabels: {app: volery}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      authorization:
        credentials: {name: volery, key: auth_token}
      relabelings:  # Ray's own Grafana dashboards go by this label
        - {sourceLabels: [__meta_kubernetes_pod_label_ray_io_cluster], targetLabel: ray_io_cluster}
    - {port: http, interval: 15s}  # the routers' metrics under vLLM's names
---
# Its spec is also a rule file for a Prometheus with no operator.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: volery
  labels: {release: prometheus}
spec:
  groups:
    - name: volery
      rules:
        - alert: VoleryNoRouter
          expr: absent(ray_volery_workers)
          for: 5m
          labels: {severity: critical}
          annotations: {summary: No router reports metrics.}
        - alert: VoleryNoWorker
          expr: max by (model_name) (ray_volery_workers + ray_volery_asleep) == 0
          for: 1m
          labels: {severity: critical}
          annotations: {summary: "{{ $labels.model_name }} has no worker."}
        - alert: VoleryRequestsFail
          expr: >-
            sum by (model_name)
            (rate(ray_volery_request_failure_total{reason=~"failed|unavailable"}[5m])) > 0
          for: 10m
          labels: {severity: critical}
          annotations: {summary: "Requests to {{ $labels.model_name }} keep failing."}
        - alert: VoleryOverloaded
          expr: >-
            sum by (model_name) (rate(ray_volery_request_failure_total{reason="overloaded"}[5m]))
            > 0.05 * sum by (model_name) (rate(ray_volery_placed_requests_total[5m]))
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "{{ $labels.model_name }} refuses over 5% as many as it serves."}
        - alert: VolerySlowFirstToken
          expr: >-
            histogram_quantile(0.95, sum by (model_name, le)
            (rate(ray_volery_time_to_first_token_seconds_bucket[5m]))) > 5
          for: 10m
          labels: {severity: warning}
          annotations: {summary: "One request in 20 to {{ $labels.model_name }} waits over 5 s."}
        - alert: VoleryKvPoolTooSmall
          expr: sum by (model_name) (rate(ray_volery_num_preemptions_total[5m])) > 1
          for: 15m
          labels: {severity: warning}
          annotations: {summary: "{{ $labels.model_name }} keeps recomputing preempted requests."}
        - alert: VoleryWorkersLost
          expr: sum by (model_name) (increase(ray_volery_moved_requests_total[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations: {summary: "{{ $labels.model_name }} keeps losing busy workers."}
        - alert: VoleryLedgerAway
          expr: max by (model_name) (ray_volery_ledger_away) == 1
          for: 2m
          labels: {severity: warning}
          annotations: {summary: "Requests to {{ $labels.model_name }} are served unpriced."}
        - alert: VolerySlowFallback
          expr: max by (model_name, worker) (ray_volery_slow_fallback) == 1
          labels: {severity: warning}
          annotations: {summary: "A worker of {{ $labels.model_name }} runs a slow fallback."}
