"""Several replicas behind one address, on Ray Serve. Only `deployments`, `local_ray` and `server` use Ray."""
