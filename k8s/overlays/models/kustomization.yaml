# Four models behind one address. The last is an application of its own, so a change to it restarts
# nothing else, and a change to the others does not restart it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../gpu]
patches:
  - target: {kind: RayService}
    patch: |
      - op: replace
        path: /spec/serveConfigV2
        value: |
          proxy_location: Disabled
          applications:
            - name: volery
              import_path: volery.cluster.app:build
              args:
                device: cuda
                host: 0.0.0.0
                require_keys: true
                routers: 2
                router_label: volery-role=router
                drain_s: 150
                models:
                  - {model: Qwen/Qwen3-8B, workers: 2, max_workers: 8, max_loras: 8}
                  - {model: Qwen/Qwen3-Embedding-0.6B, gpus_per_worker: 0.5}
                  - {model: Qwen/Qwen3-Reranker-0.6B, task: rerank, gpus_per_worker: 0.5}
            - name: coder
              import_path: volery.cluster.app:build
              route_prefix: null
              args:
                name: coder
                join: volery
                model: Qwen/Qwen2.5-Coder-7B-Instruct
                device: cuda
                workers: 0
                max_workers: 4
                worker_wait_s: 900  # for a new pod, and the download
                drain_s: 150
