# One volume for all pods, so that a new worker neither downloads nor compiles.
# It needs a storage class with ReadWriteMany and file locks.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [claim.yaml]
patches:
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/0
        value: {name: cache, persistentVolumeClaim: {claimName: volery-cache}}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0
        value: {name: cache, persistentVolumeClaim: {claimName: volery-cache}}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/0
        value: {name: cache, persistentVolumeClaim: {claimName: volery-cache}}
