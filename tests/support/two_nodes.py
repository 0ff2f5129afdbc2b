"""Two Ray nodes on loopback, with Volery on both. It takes one command a line, and answers each."""

import json
import os
import sys
import tempfile
from pathlib import Path

from volery.cluster.preflight import preflight
from volery.cluster.ray_runtime import ray_runtime
from volery.cluster.settings import Settings


def add_node():
    """With the same care as the first: a home whose Ray config names a provider."""
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    home, private = os.environ["HOME"], tempfile.mkdtemp(dir=sys.argv[2])
    (Path(private) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ["HOME"] = private
    try:
        place = {
            "gcs_address": ray.get_runtime_context().gcs_address,
            "node_ip_address": "127.0.0.1",
        }
        ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
        size = {"num_cpus": int(ray.cluster_resources()["CPU"]), "object_store_memory": 80 << 20}
        return Node(RayParams(**place, **ports, **size, include_dashboard=False), head=False)
    finally:
        os.environ["HOME"] = home


def main():
    answers, sys.stdout = sys.stdout, sys.stderr
    with ray_runtime(None):
        import ray
        from ray import serve

        from volery.cluster.app import build_application
        from volery.cluster.home import admin_key
        from volery.cluster.launch import with_ports
        from volery.cluster.layout import Layout

        admin_key(create=True)
        second = add_node()
        chosen = {"grpc_port": 0, "http_port": 0, "ledger": ":memory:", "kv_tokens": 4096}
        settings = with_ports(Settings(model=sys.argv[1], drain_s=5, **chosen))
        cores = min(node["Resources"]["CPU"] for node in ray.nodes())
        layout, head = Layout(2, 0, cores, 1, 0.5), ray.get_runtime_context().get_node_id()
        serve.start(proxy_location="Disabled")
        for command in sys.stdin:
            if command.strip() == "deploy":
                application = build_application(settings, preflight(settings), [layout], head)
                serve.run(application, route_prefix=None)
            else:
                second.kill_all_processes(check_alive=False, wait=True)
            print(json.dumps(f"127.0.0.1:{settings.grpc_port}"), file=answers, flush=True)


if __name__ == "__main__":
    main()
