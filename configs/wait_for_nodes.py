"""On the head, `node.sh wait`: return once the machines that the cluster file asks for have joined.

Serve places replicas on the machines that are there, and the defaults for `device`, `workers` and
`threads` count them. A deploy that comes sooner would therefore crowd the head.
"""

import json
import re
import sys
import time
from pathlib import Path

import ray

TIMEOUT_S = 1800
LOGS = Path("/tmp/ray/session_latest/logs")


def main() -> None:
    config = json.loads(Path("~/ray_bootstrap_config.yaml").expanduser().read_text())
    wanted = 1 + sum(kind.get("min_workers", 0) for kind in config["available_node_types"].values())
    ray.init(address="auto", logging_level="error", log_to_driver=False)
    deadline_s, shown = time.monotonic() + TIMEOUT_S, 0
    while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
        if joined != shown:
            print(f"{joined} of {wanted} machines have joined.", flush=True)
            shown = joined
        # A cloud replaces a machine whose set-up failed. One of your own is never tried again.
        if config["provider"]["type"] == "local" and (failed := failed_machines()):
            give_up(f"The set-up failed on {', '.join(failed)}.")
        if time.monotonic() > deadline_s:
            give_up(f"They have not all joined in {TIMEOUT_S // 60} minutes.")
        time.sleep(1)
    print(f"All {wanted} machines have joined.")


def failed_machines() -> list[str]:
    log = (LOGS / "monitor.log").read_text(errors="replace")
    return re.findall(r"and ip (\S+)\. \(launch failed\)", log)


def give_up(reason: str) -> None:
    sys.exit(f"{reason} {LOGS}/monitor.out on the head says why. Fix it, and run `ray up` again.")


if __name__ == "__main__":
    main()
