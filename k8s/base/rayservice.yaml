# Three kinds of pod: Ray's head, the routers, and the workers. An overlay adds serveConfigV2.
#
# A stopping pod has 180 s: 5 to leave the Services, and drain_s (150) to finish its streams.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: volery
spec:
  upgradeStrategy:
    type: NewCluster  # an incremental upgrade has no gRPC route
  rayClusterDeletionDelaySeconds: 180
  excludeHeadPodFromServeSvc: true  # Serve's proxy is off; services.yaml has the way in
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
      secretName: volery
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      securityContext: &confined
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        object-store-memory: &store "268435456"  # tokens do not pass through it
      template:
        metadata:
          labels: {app: volery, volery-role: head}
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile: {type: RuntimeDefault}
          terminationGracePeriodSeconds: 180
          initContainers:
            - name: check-ray-version
              image: volery
              securityContext: *confined
              env:
                - {name: WANTED, value: from rayVersion}
              command:
                - python
                - -c
                - |
                  import importlib.metadata, os
                  found, wanted = importlib.metadata.version("ray"), os.environ["WANTED"]
                  assert found == wanted, f"the image has Ray {found}, not {wanted}: rebuild it"
          containers:
            - name: ray
              image: volery
              securityContext: *confined
              env: &secrets  # Serve may build the application on any node
                - name: VOLERY_ADMIN_KEY
                  valueFrom: {secretKeyRef: {name: volery, key: VOLERY_ADMIN_KEY}}
                - name: VOLERY_LEDGER
                  valueFrom: {secretKeyRef: {name: volery, key: VOLERY_LEDGER}}
                - name: HF_TOKEN
                  valueFrom: {secretKeyRef: {name: volery, key: HF_TOKEN, optional: true}}
                - {name: VOLERY_RUN_FOLDER, value: /tmp/volery-run}  # for probes and `volery drain`
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}  # KubeRay requires it
                - {name: metrics, containerPort: 8080}
              resources:
                requests: {cpu: "1", memory: 4Gi}
                limits: {memory: 4Gi}
              lifecycle:
                preStop:  # the others drain meanwhile, and need Ray to do it
                  exec: {command: [sleep, "170"]}
              volumeMounts: &mounts
                - {name: cache, mountPath: /cache}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes: &volumes
            - name: cache  # models, kernels and compiled pipelines
              emptyDir: {}
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 2Gi}

    workerGroupSpecs:
      # Not on the head: KubeRay deploys nothing until the head is ready, and this pod is ready
      # only once the model can answer.
      - groupName: router
        replicas: 2  # as many as the overlay's `routers`: each has a pod to itself
        minReplicas: 2
        maxReplicas: 2
        labels: {volery-role: router}
        rayStartParams: {num-cpus: "0", num-gpus: "0", object-store-memory: *store}
        template:
          metadata:
            labels: &router {app: volery, volery-role: router}
          spec:
            topologySpreadConstraints:  # within one cluster, as an upgrade has two
              - &spread
                topologyKey: kubernetes.io/hostname
                maxSkew: 1
                whenUnsatisfiable: ScheduleAnyway
                labelSelector: {matchLabels: *router}
                matchLabelKeys: [ray.io/cluster]
              - {<<: *spread, topologyKey: topology.kubernetes.io/zone}
            securityContext: *user
            terminationGracePeriodSeconds: 180
            containers:
              - name: ray
                image: volery
                securityContext: *confined
                env: *secrets
                ports:
                  - {name: grpc, containerPort: 50051}
                  - {name: http, containerPort: 8000}
                  - {name: metrics, containerPort: 8080}
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {memory: 4Gi}
                readinessProbe:
                  httpGet: {path: /health, port: http}
                  periodSeconds: 2
                  timeoutSeconds: 2
                lifecycle: &drain
                  preStop:
                    exec: {command: [bash, -c, sleep 5; volery drain]}
                volumeMounts: *mounts
            volumes: *volumes

      - groupName: workers
        # Serve's numbers set the size. KubeRay does not pass changes of these to a live cluster.
        replicas: 1
        minReplicas: 1
        maxReplicas: 256
        rayStartParams: {object-store-memory: *store}
        template:
          metadata:
            labels: {app: volery, volery-role: worker}
          spec:
            securityContext: *user
            terminationGracePeriodSeconds: 180
            containers:
              - name: ray
                image: volery
                securityContext: *confined
                env: *secrets
                ports:
                  - {name: metrics, containerPort: 8080}
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
                readinessProbe:  # a loaded, healthy worker keeps touching its file
                  exec:
                    command:
                      - bash
                      - -c
                      - find "$VOLERY_RUN_FOLDER" -name 'worker-*' -newermt '-15 seconds' | grep -q .
                  periodSeconds: 5
                lifecycle: *drain
                volumeMounts: *mounts
            volumes: *volumes
