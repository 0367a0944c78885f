"""Runs version 1 of Ray's real autoscaler, with a provider whose new nodes never arrive.

python stalled_autoscaler.py GCS_ADDRESS FOLDER
"""

import json
import os
import runpy
import sys
import threading
from pathlib import Path

CONFIG = {
    "cluster_name": "stalled",
    "max_workers": 1,
    "upscaling_speed": 1,
    "idle_timeout_minutes": 60,
    "provider": {
        "type": "fake_multinode",
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "large": {"resources": {"CPU": 4, "GPU": 4}, "node_config": {}, "max_workers": 1},
    },
    "auth": {},
    "file_mounts": {},
    **{
        key: []
        for key in (
            *("cluster_synced_files", "setup_commands", "head_setup_commands"),
            *("worker_setup_commands", "worker_start_ray_commands"),
        )
    },
}


def main(address, folder):
    os.environ |= {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    from ray.autoscaler._private.fake_multi_node import node_provider

    def never(*_, **__):
        threading.Event().wait()

    node_provider.FakeMultiNodeProvider.create_node_with_resources_and_labels = never
    (path := Path(folder) / "autoscaler.yaml").write_text(json.dumps(CONFIG))
    sys.argv[1:] = [
        f"--gcs-address={address}",
        f"--autoscaling-config={path}",
        f"--logs-dir={folder}",
        "--logging-rotate-bytes=0",
        "--logging-rotate-backup-count=0",
    ]
    runpy.run_module("ray.autoscaler._private.monitor", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
