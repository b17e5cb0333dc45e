# keepwarm on an existing Ray cluster: `serve run deploy/serve.yaml`. docs/cluster.md has the details.
# Every machine needs keepwarm[cluster], with an engine built for its GPUs.

proxy_location: HeadOnly
http_options:
  host: 0.0.0.0
  port: 8080

applications:
  - name: keepwarm
    route_prefix: /
    import_path: keepwarm.cli.cluster:build
    args:
      replicas: 4
      gpus_per_replica: 1
      # The flags of `keepwarm serve`. Ray shows this file to whoever can reach its dashboard, so keys go
      # in a file of their own.
      flags: >-
        -m /models/model.gguf
        -c 131072
        --cache-ram 32768
        --cache-dir /var/cache/keepwarm
        --api-key-file /etc/keepwarm/keys
