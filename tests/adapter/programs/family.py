"""No torch. A forked worker, and a child in a session of its own, as torchrun's ranks are. All tick until told."""

import os
import subprocess
import sys
import time
from pathlib import Path

folder = Path(sys.argv[1])
role = sys.argv[2] if len(sys.argv) > 2 else "parent"
if role == "parent":
    if (folder / "listen").exists():
        import debugpy

        print(debugpy.listen(("127.0.0.1", 0))[1], flush=True)
        debugpy.wait_for_client()
    subprocess.Popen([sys.executable, __file__, str(folder), "rank"], start_new_session=True)
    if os.fork() == 0:
        role = "worker"
(folder / f"{role}.tmp").write_text(str(os.getpid()))
(folder / f"{role}.tmp").rename(folder / f"{role}.pid")
while not (folder / "finish").exists():
    time.sleep(0.05)  # @tick
(folder / f"{role}.done").touch()
