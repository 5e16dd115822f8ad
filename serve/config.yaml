# For `serve deploy serve/config.yaml`. docs/serving.md describes each key.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # Any other address needs REVISE_VQATD_API_KEY in the environment of the cluster's nodes.
  port: 8000

applications:
  - name: revise-vqatd
    route_prefix: /
    import_path: revise_vqatd.serving.app:build
    args:
      allow_hosts: []
      models:  # Two replicas share each GPU. On CPUs, set `gpus: 0` and more `cpus`.
        - name: revise
          model: HuggingFaceTB/SmolVLM-500M-Instruct
          min_replicas: 1
          max_replicas: 8
          target_requests: 64
          max_queued: 256
          gpus: 0.5
        - name: vqatd
          model: s3://your-bucket/models/vqatd  # The --output of `train vqatd`.
          min_replicas: 0
          max_replicas: 4
          target_requests: 64
          max_queued: 256
          gpus: 0.5
