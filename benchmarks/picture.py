"""Prints the README's picture: what `gpus` says of a real cluster, as SVG."""

import io

from rich.console import Console
from rich.text import Text

from lease_reaper.demo.driver import Driver
from tests.real_ray.test_gpus import PRELUDE
from tests.support import product
from tests.support.local_ray import leak, ray_cluster
from tests.support.recipes import until_dump

# Rich's own template would load a font from the web.
TEMPLATE = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font: {char_height}px/{line_height}px Menlo, Consolas, monospace }}
.{unique_id}-title {{ font: bold 18px sans-serif }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">
{backgrounds}<g class="{unique_id}-matrix">{matrix}</g>
</g>
</svg>
"""


def main():
    pod = {"RAY_CLOUD_INSTANCE_ID": "chat-gpu-worker-x7k2p"}
    with ray_cluster({"cpus": 8, "gpus": 8}, env=pod) as ray:
        notebook = Driver.on(ray.cluster, ray.node)
        notebook.run("start('notebook', num_gpus=3, lifetime='detached')\npid_of('notebook', 60)")
        notebook.run("ray.shutdown()")
        ray.driver.run(
            f"{PRELUDE}\ngroup = ray.util.placement_group([{{'GPU': 1}}] * 3, name='finetune')\n"
            "assert group.wait(60)"
        )
        for name in ("trainer-0", "trainer-1"):
            ray.occupy(name, "num_cpus=0, scheduling_strategy=Inside(group)")
        ray.driver.run("task = nap.options(num_gpus=0.5, name='embed').remote()")
        until_dump(ray, lambda dump: len(dump.leases) == 4, "the work to start")
        leak(ray, "old-experiment")
        ray.give_up("old-experiment")
        ray.queue("urgent-job")
        ray.driver.run("time.sleep(5)")
        env = ray.cluster.env | {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}
        said = product.run("gpus", "--address", ray.cluster.address, env=env).stdout
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi(said))
    print(console.export_svg(title="lease-reaper gpus", code_format=TEMPLATE, unique_id="gpus"))


if __name__ == "__main__":
    main()
