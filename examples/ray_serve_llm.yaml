# A Ray Serve LLM config in which only `import_path` has changed. It was ray.serve.llm:build_openai_app.
# serve run examples/ray_serve_llm.yaml, or headrace serve examples/ray_serve_llm.yaml
applications:
  - name: headrace
    route_prefix: /
    import_path: serve_app:build_app
    args:
      llm_configs:
        - model_loading_config:
            model_id: smollm
            model_source: HuggingFaceTB/SmolLM2-135M-Instruct
          engine_kwargs:
            max_model_len: 4096
          deployment_config:
            autoscaling_config:
              min_replicas: 1
              max_replicas: 1
