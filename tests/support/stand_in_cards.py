"""GPUs for a local Ray node that has none. Ray's agent reads them through a stand-in library."""

import subprocess
from pathlib import Path

from tests.support.tiers import program

SOURCE = Path(__file__).with_name("nvml_stand_in.c")
TOTAL_MIB = 81_920


def card(percent=0, memory_mib=0, pid=None):
    """Describe one card. A `percent` of -1 means that the driver cannot measure it."""
    process = f"proc {pid} {memory_mib} {percent}\n" if pid else ""
    return f"gpu {percent} {memory_mib} {TOTAL_MIB} 100\n{process}"


def sliced_card(slices):
    """Describe a card that MIG has cut into slices."""
    return card() + f"mig 0 {TOTAL_MIB // slices}\n" * slices


class StandInCards:
    """The cards of one node. Start the node with `env`, and then set their readings with `show`."""

    def __init__(self, folder, count, model="H100", period_seconds=0.5):
        folder.mkdir(parents=True, exist_ok=True)
        library = folder / "libnvidia-ml.so.1"
        compiler = program("stand-in GPU", "gcc")
        subprocess.run([compiler, "-shared", "-fPIC", "-o", library, SOURCE], check=True)
        self._file = folder / "cards"
        self.env = {
            "LD_LIBRARY_PATH": str(folder),
            "STAND_IN_CARDS": str(self._file),
            "STAND_IN_MODEL": model,
            "REPORTER_UPDATE_INTERVAL_MS": str(round(1000 * period_seconds)),
        }
        self.show(*[card()] * count)

    def show(self, *cards):
        """Replace the readings in one step, because the agent may read them at any moment."""
        draft = self._file.with_suffix(".new")
        draft.write_text("".join(cards))
        draft.replace(self._file)

    def break_driver(self):
        self._file.unlink()
