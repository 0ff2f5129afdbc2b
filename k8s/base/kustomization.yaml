apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rayservice.yaml
  - services.yaml
  - policies.yaml
  - monitoring.yaml
  - ../../cluster/grafana
replacements:
  - source: {kind: RayService, fieldPath: spec.rayClusterConfig.rayVersion}
    targets:
      - select: {kind: RayService}
        fieldPaths:
          - spec.rayClusterConfig.headGroupSpec.template.spec.initContainers.0.env.0.value
