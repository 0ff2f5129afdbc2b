# Qwen3-32B on 2 to 8 workers, each a pod with two 80 GB GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../gpu]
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
                model: Qwen/Qwen3-32B
                device: cuda
                tensor_parallel: 2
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
          requests: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "2", ephemeral-storage: 100Gi}
          limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "2"}
      - op: replace  # for NCCL
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/1/emptyDir/sizeLimit
        value: 8Gi
