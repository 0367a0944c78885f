"""A local cluster for the versions of Ray that `LeanCluster` cannot run. It needs root."""

from lease_reaper.demo.cluster import LocalCluster
from tests.support.tiers import require_root


class MountedCluster(LocalCluster):
    """A cluster in which each node has its own folder mounted as Ray's temp dir.

    An old Ray gives every node the head's temp dir.
    """

    def spawn(self, node, command, **options):
        require_root("an older Ray")
        shared = self.folder / "ray"
        shared.mkdir(exist_ok=True)
        script = f'mount --bind {node.folder} {shared} && exec "$@"'
        command = [f"--temp-dir={shared}" if "--temp-dir=" in word else word for word in command]
        return super().spawn(
            node, ["unshare", "--mount", "sh", "-c", script, "-", *command], **options
        )
