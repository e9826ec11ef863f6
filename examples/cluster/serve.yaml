# Four engines behind port 8000 of every node:  serve deploy examples/cluster/serve.yaml
# Every node needs omnijax with its ray and cuda extras, and the same /shared.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0  # Set OMNIJAX_API_KEY in the nodes' environment before opening this to others.
  port: 8000
applications:
  - name: omnijax
    import_path: omnijax.serving.cluster:application
    runtime_env:
      env_vars:
        HF_HOME: /shared/huggingface
        JAX_COMPILATION_CACHE_DIR: /shared/compiled
    args:  # the flags of `omnijax serve`, and gpus_per_replica
      model: local
      replicas: 4
      voices_dir: /shared/voices
