# The dashboard ships with the package too, so it lives here and not in k8s/.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: volery-grafana
    files: [volery.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}  # what Grafana's sidecar looks for
