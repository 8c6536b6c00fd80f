# Llama 3.3 70B on four GPUs with 80 GB each. The repository is gated, so set HF_TOKEN.
# headrace serve configs/llama-70b.yaml, or serve run configs/llama-70b.yaml
applications:
  - name: headrace
    import_path: serve_app:build_app
    runtime_env:
      env_vars:  # Serve would log the args below, with any api_keys
        __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: actors.process.prepare
    args:  # see docs/settings.md
      models:
        - model: meta-llama/Llama-3.3-70B-Instruct
          device: cuda
          tensor_parallel_size: 4

logging_config:
  log_level: WARNING

http_options:
  host: 127.0.0.1
  port: 8000

controller_options:
  runtime_env:
    env_vars:
      # Serve's own actors start sooner with it too.
      __RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR: actors.process.prepare
      # HAProxy ships for Linux only. Without these two, Serve's slower Python proxy does its work.
      RAY_SERVE_ENABLE_HA_PROXY: "1"
      RAY_SERVE_THROUGHPUT_OPTIMIZED: "1"
      # The second would also hide why a deployment has failed.
      RAY_SERVE_LOG_TO_STDERR: "1"
      # HAProxy needs about a second to drop a stopping replica, and would lose requests if that closed first.
      RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S: "3"
      # HAProxy cuts the streams that are still open this long after it reloads, which it does as replicas change.
      RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S: "3600"
      # A connection from before a reload still leads to the old replicas. Its request must get past all that are gone.
      RAY_SERVE_HAPROXY_OBSERVE_ERROR_LIMIT: "1"
      RAY_SERVE_HAPROXY_RETRIES: "64"
      # One thread keeps up with two ingress replicas. More, on few cores, only add delay.
      RAY_SERVE_HAPROXY_NBTHREAD: "1"
      # Serve's controller and its metrics would each run ten times a second, on the cores that the model needs.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.25"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "5000"
      # A lease carries its prompts' tokens.
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "268435456"
      # On a busy machine the proxy takes longer to start than Serve would wait.
      RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S: "30"
      # A dead response cache or grammar compiler would go unnoticed for up to 10 s.
      RAY_SERVE_DEPLOYMENT_ACTOR_HEALTH_CHECK_PERIOD_S: "1"
      # A frozen replica would keep its requests for as long as it may drain.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
