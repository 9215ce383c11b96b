"""One step of a measurement, in a process of its own. JSON comes in on stdin and out on stdout."""

import json
import os
import sys
from importlib import import_module
from types import ModuleType

from benchmarks.workload import Place, PoisonedTally, Tally, check


def drain_peer(peer: ModuleType, place: Place, count: int) -> dict[str, float]:
    tally = Tally(count)
    check(peer.work(place, tally), 0, "messages left")
    tally.verify()
    return {"rate": tally.rate_between_calls()}


def main() -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answer
    job = json.load(sys.stdin)
    module = import_module(f"benchmarks.{job['module']}")
    place, step, options = Place(**job["place"]), job["step"], job["options"]
    if not job["module"].startswith("peers.") or step not in ("fill", "drain", "poison"):
        result = getattr(module, step)(place, job["count"], **options)
    elif step == "fill":
        result = module.fill(place, job["count"])
    elif step == "drain":
        result = drain_peer(module, place, job["count"])
    else:
        tally = PoisonedTally()
        result = tally.outcome(left=module.work(place, tally, **options))
    with answer:
        json.dump(result, answer)


if __name__ == "__main__":
    main()
