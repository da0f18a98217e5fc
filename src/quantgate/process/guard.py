"""Leads a process group, and kills the group when quantgate is gone.

It is a process of its own because nothing inside pytest runs after SIGKILL, and nothing inside
an engine runs while native code hangs holding the GIL. Run as a script, with the parent's id and
a scratch folder to remove.
"""

import os
import select
import signal
import sys


def main(parent: int, scratch: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # Standard input ends when the parent does, unless a fork of the parent still holds the pipe.
    while os.getppid() == parent and not select.select([0], [], [], 0.5)[0]:
        pass
    try:
        import shutil  # Imported late, as it is slow and most guards never get here.

        shutil.rmtree(scratch, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
