# A chat model, an embedder and a reranker on one device: a GPU if there is one, and otherwise the CPU.
# headrace serve configs/retrieval.yaml, or serve run configs/retrieval.yaml
applications:
  - name: headrace
    import_path: serve_app:build_app
    runtime_env:
      env_vars:
        # This hook stops Serve from logging `args`, which may contain api_keys.
        __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: actors.process.prepare
        RAY_worker_niceness: "0"  # at Ray's default of 15, any other busy process starves the model
    args:  # see docs/reference/settings.md
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          served_model_name: chat
          gpus_per_rank: 0.5  # the three fractions place all models on one GPU; a CPU ignores them
          gpu_memory_utilization: 0.7  # leaves memory for the two encoders, which have no KV cache
        - model: sentence-transformers/all-MiniLM-L6-v2
          served_model_name: embedder
          gpus_per_rank: 0.25
        - model: cross-encoder/ms-marco-MiniLM-L6-v2
          served_model_name: reranker
          gpus_per_rank: 0.25

logging_config:
  log_level: WARNING

http_options:
  host: 127.0.0.1
  port: 8000

controller_options:
  runtime_env:
    env_vars:
      # The hook also raises the GC threshold, which shortens the start-up of Serve's actors.
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: actors.process.prepare
      RAY_worker_niceness: "0"
      # Use HAProxy (Linux only). Without these two variables, Serve uses its slower Python proxy.
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      # RAY_SERVE_THROUGHPUT_OPTIMIZED disables logging to stderr, which would hide deployment errors.
      RAY_SERVE_LOG_TO_STDERR: "1"
      # It also makes handles need an event loop, which Ray Data's workers lack. Headrace's own handles ignore this.
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "1"
      # HAProxy takes about 1 s to remove a stopping replica. Requests fail if the replica exits before that.
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"
      # HAProxy reloads when the replicas change, and closes older streams after this timeout.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      # A connection opened before a reload uses the old replica list, so retry past every removed replica.
      RAY_SERVE_HAPROXY_OBSERVE_ERROR_LIMIT: "1"
      RAY_SERVE_HAPROXY_RETRIES: "64"
      # One thread is sufficient for two ingress replicas. With few cores, more threads only add latency.
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      # By default, Serve's control loop and metrics export each run at 10 Hz and take CPU time from the model.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
      # A call to an engine contains the token ids of all of the request's prompts.
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "268435456"
      # On a loaded machine, the proxy takes longer to start than the default timeout.
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"
      # By default, a failed response cache or grammar compiler is detected after up to 10 s.
      RAY_SERVE_DEPLOYMENT_ACTOR_HEALTH_CHECK_PERIOD_S: "1"
      # Otherwise an unresponsive replica blocks its requests until drain_timeout_s expires.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
