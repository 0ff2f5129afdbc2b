# Whoever reaches Ray's ports with its token can run any code, and tokens pass between the pods
# unencrypted. So only the router's two ports are open to all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: volery
spec:
  podSelector:
    matchLabels: {app: volery}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: volery}
    - ports: [{port: grpc}, {port: http}]
    - from:
        - namespaceSelector: {}
          podSelector:  # its `name` label differs between Helm and kustomize
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: dashboard}]
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports: [{port: metrics}]
---
# A RayCluster has no scale subresource, so Kubernetes takes only a number for minAvailable.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: volery-workers
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: volery, volery-role: worker}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: volery-routers
spec:
  minAvailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: volery, volery-role: router}
