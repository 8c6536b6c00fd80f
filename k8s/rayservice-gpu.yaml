# A 70B model that autoscales with load, with one pod of four 80 GB GPUs per replica. See docs/deploy/kubernetes.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: headrace
spec:
  rayClusterDeletionDelaySeconds: 360  # after an upgrade, let the old cluster's streams finish
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: headrace
        import_path: serve_app:build_app
        runtime_env:
          env_vars:
            # This hook stops Serve from logging `args`, which may contain api_keys.
            __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: actors.process.prepare
            RAY_worker_niceness: "0"  # at Ray's default of 15, any other busy process starves the model
        args:
          drain_timeout_s: 300
          ingress:
            autoscaling_config: {min_replicas: 2, max_replicas: 8}
          models:
            - model: meta-llama/Llama-3.3-70B-Instruct
              device: cuda  # `auto` is resolved on the head node, possibly before any GPU worker has joined
              tensor_parallel_size: 4
              max_model_len: 32768
              autoscaling_config: {min_replicas: 1, max_replicas: 4}
        deployments:
          # An ingress replica on a GPU pod would prevent the autoscaler from removing that pod.
          - name: Ingress
            ray_actor_options: {num_cpus: 0, resources: {ingress: 1}}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token  # KubeRay generates the token and injects it into every pod
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # prevents ranks from being scheduled on the head node
        object-store-memory: "268435456"  # Ray's default exceeds /dev/shm; tensors do not use the object store
      template:
        metadata: &metadata
          labels: {app: headrace}
        spec:
          terminationGracePeriodSeconds: 360
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: ray
              image: &image registry.example.com/headrace:0.1.0
              env: &env
                - name: HEADRACE_API_KEYS
                  valueFrom:
                    secretKeyRef: {name: headrace, key: api-keys}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: headrace, key: hf-token, optional: true}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "268435456"}
                - {name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S, value: "0.25"}
                - {name: RAY_SERVE_METRICS_EXPORT_INTERVAL_MS, value: "5000"}
                - {name: RAY_SERVE_LOG_TO_STDERR, value: "1"}
                - {name: RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP, value: "1"}
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "30"}
                - {name: RAY_SERVE_DEPLOYMENT_ACTOR_HEALTH_CHECK_PERIOD_S, value: "1"}
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                # HAProxy reloads when the replicas change, and closes older streams after this timeout.
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
                - {name: RAY_SERVE_HAPROXY_OBSERVE_ERROR_LIMIT, value: "1"}
                - {name: RAY_SERVE_HAPROXY_RETRIES, value: "64"}
                # Must be above drain_timeout_s and below terminationGracePeriodSeconds.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "345"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
              # These probes check only Ray, so that a slow model load cannot restart the pod.
              startupProbe: &startup-probe
                httpGet: &ray-health {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 120
              livenessProbe: &liveness-probe
                httpGet: *ray-health
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              # KubeRay deploys the app once the head is ready, and checks the head's proxy itself.
              readinessProbe: *liveness-probe
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shm, mountPath: /dev/shm}
                - {name: cache, mountPath: /cache}
                - {name: kernel-cache, mountPath: /kernel-cache}
          volumes:
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 1Gi}
            - &cache
              name: cache
              persistentVolumeClaim: {claimName: headrace-cache}
            - &kernel-cache  # pod-local, as concurrent compiles fail on a network file system
              name: kernel-cache
              emptyDir: {sizeLimit: 4Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 5  # the model's max_replicas, plus one pod for a replacement replica
        rayStartParams:
          object-store-memory: "268435456"
        template:
          metadata: *metadata
          spec:
            terminationGracePeriodSeconds: 360
            securityContext: *user
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                env: *env
                ports: &ports
                  - {name: serve, containerPort: 8000}
                  - {name: metrics, containerPort: 8080}
                startupProbe: *startup-probe
                livenessProbe: *liveness-probe
                # Readiness only selects the Service's endpoints. Serve runs a proxy only on nodes with a replica,
                # so a pod that is idle, is draining or has only ranks is expected to be unready.
                readinessProbe: &proxy-probe
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 1
                resources:
                  requests: {cpu: "24", memory: 192Gi, nvidia.com/gpu: "4"}
                  limits: {cpu: "24", memory: 192Gi, nvidia.com/gpu: "4"}
                volumeMounts: *mounts
            volumes:
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 16Gi}
              - *cache
              - *kernel-cache
      - groupName: ingress
        replicas: 2
        minReplicas: 2
        maxReplicas: 9
        rayStartParams:
          object-store-memory: "268435456"
          resources: '"{\"ingress\": 1}"'
        template:
          metadata: *metadata
          spec:
            terminationGracePeriodSeconds: 360
            securityContext: *user
            containers:
              - name: ray
                image: *image
                env: *env
                ports: *ports
                startupProbe: *startup-probe
                livenessProbe: *liveness-probe
                readinessProbe: *proxy-probe
                volumeMounts: *mounts
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {cpu: "2", memory: 4Gi}
            volumes:
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 1Gi}
              - *cache
              - *kernel-cache
---
# The model weights, downloaded once and shared by all pods.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: headrace-cache
spec:
  accessModes: [ReadWriteMany]  # set storageClassName if the default class does not support this mode
  resources:
    requests: {storage: 300Gi}
