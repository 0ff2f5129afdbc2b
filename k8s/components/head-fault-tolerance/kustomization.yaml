# Keeps Ray's state in a Redis, so that the router and the workers outlive the head's pod.
# Set the address, and add REDIS_PASSWORD to the Secret.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: redis:6379
          redisPassword:
            valueFrom: {secretKeyRef: {name: volery, key: REDIS_PASSWORD}}
