# SmolLM2-135M-Instruct on 2 to 8 workers of 4 cores.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
images:
  - {name: volery, newName: volery, newTag: 0.2.0-cpu}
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
                model: HuggingFaceTB/SmolLM2-135M-Instruct
                device: cpu
                workers: 2
                max_workers: 8
                cpus_per_worker: 4
                target_requests: 16
                host: 0.0.0.0
                require_keys: true
                routers: 2
                router_label: volery-role=router
                drain_s: 150
