# Qwen3-0.6B on 2 to 8 workers of one GPU.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: volery, newName: volery, newTag: 0.2.0-gpu}
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/serveConfigV2
        value: |
          proxy_location: Disabled
          applications:
            - name: volery
              import_path: volery.cluster.app:build
              args:
                model: Qwen/Qwen3-0.6B
                device: cuda
                workers: 2
                max_workers: 8
                host: 0.0.0.0
                require_keys: true
                routers: 2
                router_label: volery-role=router
                drain_s: 150
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
        value:
          requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
          limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
